"""Download a public dataset or checkpoint, or list them."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bimim.errors import require
from bimim.options import parse
from bimim.pretrained.catalog import CHECKPOINTS, FAMILIES, CheckpointReference
from bimim.reporting.tables import format_text_table
from bimim.utils.files import check_output_path, lock_directory, write_atomically
from bimim.utils.http import download_file

_EUROSAT = "https://hf.co/datasets/torchgeo/eurosat/resolve/1ce6f1bfb56db63fd91b6ecc466ea67f2509774c"
_EUROSAT_RGB = "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd"
_BIGEARTHNET_LISTS = "https://git.tu-berlin.de/rsim/BigEarthNet-MM_19-classes_models/-/raw/9a5be07346ab0884b2d9517475c27ef9db9b5104/splits"
_EUROSAT_LISTS = {
    f"{_EUROSAT}/eurosat-train.txt": "908f142e73d6acdf3f482c5e80d851b1",
    f"{_EUROSAT}/eurosat-val.txt": "95de90f2aa998f70a3b2416bfe0687b4",
    f"{_EUROSAT}/eurosat-test.txt": "7ae5ab94471417b6e315763121e67c5f",
    f"{_EUROSAT}/eurosat-spatial-train.txt": "7be3254be39f23ce4d4d144290c93292",
    f"{_EUROSAT}/eurosat-spatial-val.txt": "acf392290050bb3df790dc8fc0ebf193",
    f"{_EUROSAT}/eurosat-spatial-test.txt": "5ec1733f9c16116bf0aa2d921fc613ef",
}
# URLs and MD5 sums as TorchGeo 0.8.1 and torchvision 0.29.1 publish them.
DATASETS = {
    "eurosat": _EUROSAT_LISTS | {f"{_EUROSAT}/EuroSATallBands.zip": "5ac12b3b2557aa56e1826e981e8e200e"},
    "eurosat-rgb": _EUROSAT_LISTS | {f"{_EUROSAT_RGB}/EuroSAT.zip": "c8fa014336c82ac7804f0398fcb19387"},
    "bigearthnet": {
        f"{_BIGEARTHNET_LISTS}/train.csv?inline=false": "623e501b38ab7b12fe44f0083c00986d",
        f"{_BIGEARTHNET_LISTS}/val.csv?inline=false": "22efe8ed9cbd71fa10742ff7df2b7978",
        f"{_BIGEARTHNET_LISTS}/test.csv?inline=false": "697fb90677e30571b9ac7699b7e5b432",
        "https://zenodo.org/records/12687186/files/BigEarthNet-S2-v1.0.tar.gz": "5a64e9ce38deb036a435a7b59494924c",
    },
}
_MANUAL_DOWNLOADS = {
    "fmow": "the Stanford Digital Repository, record vg497cb6002",
    "segmunich": "TUM_128.zip, linked from the SpectralGPT repository",
    "sen1floods11": "the bucket named in the cloudtostreet/Sen1Floods11 repository",
}
_ARCHIVE_FORMATS = {".zip": "zip", ".tar.gz": "gztar"}


@dataclass(kw_only=True)
class DownloadOptions:
    """NAME is a dataset or a checkpoint from --list. An interrupted download resumes when the command is repeated."""

    name: str = ""
    list: bool = False
    """Print the names, with the size and the licence of each checkpoint, and download nothing."""
    out: str | None = None
    """A dataset's directory, which `bimim finetune --data` accepts. A checkpoint is cached, and copied here."""
    mirror: str | None = None
    """The URL of a directory with a dataset's files, to download from instead."""


def main(arguments: Sequence[str]) -> None:
    options = parse(DownloadOptions, arguments, "download", positional=[] if "--list" in arguments else ["name"])
    name = options.name.lower().replace("_", "-").removesuffix("-sentinel")
    if options.list:
        print(format_catalog())
    elif name in CHECKPOINTS:
        _download_checkpoint(name, options)
    else:
        _download_dataset(name, options)


def format_catalog() -> str:
    table = [["Checkpoint", "Parameters", "Weights", "Licence", "Input"]]
    for name, checkpoint in CHECKPOINTS.items():
        family, size = FAMILIES[checkpoint.family], checkpoint.million_parameters
        table.append([name, f"{size} M", f"{4 * size:,} MB", family.licence, family.input_summary])
    return (
        f"{format_text_table(table)}\n\nSizes are those of the encoder. A file that also holds a decoder is larger.\n"
        "--init, probe, embed and export take these names, and timm:NAME for any timm model.\n\n"
        f"Datasets: {', '.join(DATASETS)}."
    )


def _download_checkpoint(name: str, options: DownloadOptions) -> None:
    from bimim.pretrained.checkpoint_files import fetch_checkpoint  # imports torch

    require(not options.mirror, "--mirror is for datasets. For a mirror of the Hugging Face Hub, set HF_ENDPOINT.")
    out, reference = options.out and check_output_path(options.out), CheckpointReference(name, None)
    path = fetch_checkpoint(reference)
    if out:
        with write_atomically(out / reference.checkpoint.file_name) as temporary_path:
            shutil.copyfile(path, temporary_path)
        path = out / reference.checkpoint.file_name
    print(f"{name} is in {path}. Its licence is {reference.family.licence}.")


def _download_dataset(name: str, options: DownloadOptions) -> None:
    require(
        not (origin := _MANUAL_DOWNLOADS.get(name)), f"BIMIM has no checksum for {name}. Fetch it yourself: {origin}."
    )
    require(name in DATASETS, f"There is no dataset or checkpoint {options.name}. See `bimim download --list`.")
    require(options.out, "--out is required: the output directory.")
    out = check_output_path(str(options.out))
    with lock_directory(out):
        for url, md5 in DATASETS[name].items():
            file = url.partition("?")[0].rpartition("/")[2]
            source_url = f"{options.mirror.rstrip('/')}/{file}" if options.mirror else url
            suffix = next((suffix for suffix in _ARCHIVE_FORMATS if file.endswith(suffix)), None)
            if suffix is None:
                download_file(source_url, out / file, "md5", md5)
            elif not (unpacked := out / file.removesuffix(suffix)).exists():
                archive = download_file(source_url, out / ".archives" / file, "md5", md5)
                print(f"Unpacking {file}")
                with write_atomically(unpacked, durable=False) as temporary_path:
                    unpack_options: dict[str, Any] = {} if suffix == ".zip" else {"filter": "data"}
                    shutil.unpack_archive(archive, temporary_path, _ARCHIVE_FORMATS[suffix], **unpack_options)
                archive.unlink()
    print(f"{options.name} is in {out}.")
