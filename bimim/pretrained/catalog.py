"""The public checkpoints that have a short name. This module imports no torch or timm.

The Hub revisions are those that TorchGeo 0.10.1 and TerraTorch 1.2.17 pin.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bimim.bands import DEFAULT_BANDS, PRESETS

ZENODO = "zenodo"


@dataclass(frozen=True)
class Family:
    licence: str
    bands: list[str]  # the bands to read beyond the default ones, and the default input of a loaded model
    input_summary: str
    image_size: int = 224


@dataclass(frozen=True)
class Checkpoint:
    family: str
    architecture: str  # timm's name
    million_parameters: int  # of the encoder
    repository: str  # on the Hub, or `ZENODO`
    revision: str  # a commit, or the number of a Zenodo record, whose files are immutable
    file_name: str


FAMILIES = {
    "ssl4eo": Family("CC BY 4.0", PRESETS["s2-l1c"], "13 bands, L1C"),
    "softcon": Family("CC BY 4.0", PRESETS["s2-l1c"], "13 bands, L1C"),
    "dofa": Family("CC BY 4.0", DEFAULT_BANDS, "any wavelengths"),
    "prithvi": Family("Apache-2.0", ["B02", "B03", "B04", "B8A", "B11", "B12"], "6 bands, L2A"),
    "terramind": Family("Apache-2.0", PRESETS["s2-l1c"], "13 bands, L1C or 12, L2A"),
    "satmae": Family("CC BY-NC 4.0", DEFAULT_BANDS, "10 bands", 96),
}
_TINY, _SMALL, _BASE, _LARGE = (f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large"))
_HUGE = "vit_huge_patch14_224"
_SSL4EO_MAE = ("wangyi111/SSL4EO-S12", "75c72195d35201dc1fb210818993518c25da566b")
_SOFTCON = ("wangyi111/softcon", "bae909781911f8ec034b4b959992fae17b973c0c")
_DOFA = ("torchgeo/dofa", "b8db318b64a90b9e085ec04ba8851233c5893666")
_SATMAE = (ZENODO, "7338613")


def _describe_ssl4eo(architecture: str, size: int, method: str, revision: str, hash_prefix: str) -> Checkpoint:
    stem = f"{architecture}_sentinel2_all_{method}"
    return Checkpoint("ssl4eo", architecture, size, f"torchgeo/{stem}", revision, f"{stem}-{hash_prefix}.pth")


def _describe_prithvi(architecture: str, size: int, variant: str, revision: str) -> Checkpoint:
    repository, file_name = f"ibm-nasa-geospatial/Prithvi-EO-2.0-{variant}", f"Prithvi_EO_V2_{variant}.pt"
    return Checkpoint("prithvi", architecture, size, repository, revision, file_name.replace("-", "_"))


def _describe_terramind(architecture: str, size: int, variant: str, revision: str) -> Checkpoint:
    repository = f"ibm-esa-geospatial/TerraMind-1.0-{variant}"
    return Checkpoint("terramind", architecture, size, repository, revision, f"TerraMind_v1_{variant}.pt")


CHECKPOINTS = {
    "ssl4eo-moco-small": _describe_ssl4eo(_SMALL, 23, "moco", "1cb683f6c14739634cdfaaceb076529adf898c74", "67c9032d"),
    "ssl4eo-moco-resnet18": _describe_ssl4eo(
        "resnet18", 11, "moco", "5b8cddc9a14f3844350b7f40b85bcd32aed75918", "59bfdff9"
    ),
    "ssl4eo-moco-resnet50": _describe_ssl4eo(
        "resnet50", 24, "moco", "da4f3c9dbe09272eb902f3b37f46635fa4726879", "df8b932e"
    ),
    "ssl4eo-dino-small": _describe_ssl4eo(_SMALL, 23, "dino", "5b41dd418a79de47ac9f5be3e035405a83818a62", "36bcc127"),
    "ssl4eo-dino-resnet50": _describe_ssl4eo(
        "resnet50", 24, "dino", "d7f14bf5530d70ac69d763e58e77e44dbecfec7c", "d6c330e9"
    ),
    "ssl4eo-mae-small": Checkpoint("ssl4eo", _SMALL, 23, *_SSL4EO_MAE, "B13_vits16_mae_ep99_enc.pth"),
    "ssl4eo-mae-base": Checkpoint("ssl4eo", _BASE, 88, *_SSL4EO_MAE, "B13_vitb16_mae_ep99_enc.pth"),
    "ssl4eo-mae-large": Checkpoint("ssl4eo", _LARGE, 306, *_SSL4EO_MAE, "B13_vitl16_mae_ep99_enc.pth"),
    "ssl4eo-mae-huge": Checkpoint("ssl4eo", _HUGE, 633, *_SSL4EO_MAE, "B13_vith14_mae_ep199_enc.pth"),
    "softcon-small": Checkpoint("softcon", "vit_small_patch14_dinov2", 22, *_SOFTCON, "B13_vits14_softcon_enc.pth"),
    "softcon-base": Checkpoint("softcon", "vit_base_patch14_dinov2", 87, *_SOFTCON, "B13_vitb14_softcon_enc.pth"),
    "dofa-base": Checkpoint("dofa", _BASE, 87, *_DOFA, "dofa_base_patch16_224-a0275954.pth"),
    "dofa-large": Checkpoint("dofa", _LARGE, 305, *_DOFA, "dofa_large_patch16_224-0ff904d3.pth"),
    "prithvi-v2-tiny-tl": _describe_prithvi(_TINY, 6, "tiny-TL", "335eadc2c45ad5abe7bd307223e1c48c5b60c41b"),
    "prithvi-v2-100m-tl": _describe_prithvi(_BASE, 86, "100M-TL", "2c84e383194986040f883cc43d7869002c425e1b"),
    "prithvi-v2-300m": _describe_prithvi(_LARGE, 304, "300M", "9eb1b1102806593963daa333bcc491b1c6f8562f"),
    "prithvi-v2-300m-tl": _describe_prithvi(_LARGE, 304, "300M-TL", "63adbd39c271da4c42f447e69b1a7c91a338cdc9"),
    "prithvi-v2-600m": _describe_prithvi(_HUGE, 632, "600M", "2a5cf6cedea1c0b31734021e2a5ac90082825414"),
    "prithvi-v2-600m-tl": _describe_prithvi(_HUGE, 632, "600M-TL", "3d72adc6dfc4cc3862bf4f41da8c83db267193c9"),
    "terramind-tiny": _describe_terramind(_TINY, 6, "tiny", "2b5ac0a3ed7dd7e922ccfd595b56607f342df343"),
    "terramind-small": _describe_terramind(_SMALL, 23, "small", "960f7549bfe9d7a08946860042f83badd604c779"),
    "satmae-base": Checkpoint("satmae", _BASE, 86, *_SATMAE, "pretrain-vit-base-e199.pth"),
    "satmae-large": Checkpoint("satmae", _LARGE, 303, *_SATMAE, "pretrain-vit-large-e199.pth"),
}


class CheckpointReference(NamedTuple):
    name: str
    path: Path | None  # of a local file, which replaces the download

    @property
    def checkpoint(self) -> Checkpoint:
        return CHECKPOINTS[self.name]

    @property
    def family(self) -> Family:
        return FAMILIES[self.checkpoint.family]


def parse_checkpoint_reference(ref: str | Path) -> CheckpointReference | None:
    """Parse `NAME`, `NAME:FILE`, or the path of a file that has its published name. Return None for any other `ref`."""
    path = Path(ref).expanduser()
    name, separator, file_name = str(ref).partition(":")
    name = name.lower().replace("_", "-")
    if name in CHECKPOINTS and not path.is_dir():
        return CheckpointReference(name, Path(file_name).expanduser() if separator else None)
    names = [name for name, checkpoint in CHECKPOINTS.items() if checkpoint.file_name == path.name]
    return CheckpointReference(names[0], path) if names and "://" not in str(ref) else None
