"""Resolves a model reference (a path, a Hub id, a URL, a public checkpoint or a timm name) and loads the model.

timm is slow to import, so only the functions that build a model import the modules that need it.
"""

import logging
import re
import shlex
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from shutil import copyfileobj
from typing import Any
from zipfile import BadZipFile, ZipFile
from zlib import crc32

from filelock import FileLock
from huggingface_hub import constants, hf_hub_download

from bimim.bands import BandList, parse_bands
from bimim.errors import UserError, format_flag, require
from bimim.models.config import EncoderConfig, InputSpec
from bimim.models.native_config import NATIVE_EMBEDDING
from bimim.models.serialization import CONFIG_FILE, HUB_ERRORS, WEIGHTS_FILE, load_model, read_config
from bimim.pretrained.catalog import CHECKPOINTS, CheckpointReference, parse_checkpoint_reference
from bimim.pretrained.options import RANDOM_INIT, TIMM_PREFIX, ModelOptions
from bimim.utils.files import write_atomically
from bimim.utils.http import download_file, redact_url

log = logging.getLogger(__name__)
BUNDLED_CHECKPOINT = "bimim-tiny-s2"
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_MAX_UNPACKED_BYTES = 64e9
_ARCHITECTURE_OPTIONS = ("embedding", "patch_size", "normalization")
_ENCODERLESS_KINDS = {
    "specialist": "a task-specific network, which has no BIMIM encoder",
    "series_encoder": "an encoder of a pixel's time series. It is an --init only for the recipes `pixel_series`",
}


def resolve_model_directory(ref: str | Path, **hub_options: Any) -> Path:
    """Return the local directory of the saved model `ref`, and download it first if it is remote."""
    if isinstance(ref, str) and "://" in ref:
        return _download_from_url(ref, Path(hub_options.get("cache_dir") or Path(constants.HF_HOME, "bimim")))
    path = Path(ref).expanduser()
    if path.name in (CONFIG_FILE, WEIGHTS_FILE) and path.is_file():
        return path.parent
    if path.is_dir():
        return path / "model" if (path / "model").is_dir() else path
    if str(ref).lower() == BUNDLED_CHECKPOINT:
        return Path(__file__).parent / "weights" / BUNDLED_CHECKPOINT
    message = f"{ref} is a public checkpoint, not a saved model. Train it with `bimim finetune --init {ref}`."
    require(not parse_checkpoint_reference(ref), message)
    require(
        not path.is_file(),
        f"{ref} is a file, not a model directory. For the weights of a public checkpoint, write NAME:{ref} with a name "
        "from `bimim download --list`. For those of a timm model, give timm:NAME and --model.timm.weights.",
    )
    # `runs/frist` has the form of a Hub id, but if the directory `runs` exists it is a typo, and no request is sent.
    hub_id = _HUB_ID.fullmatch(ref.removeprefix("hf:")) if isinstance(ref, str) and not path.parent.is_dir() else None
    if not hub_id:
        name = str(ref).partition(":")[0].lower()
        names = [other for other in CHECKPOINTS if other.startswith(name)] or get_close_matches(name, CHECKPOINTS)
        suggestion = f" Public checkpoints with a similar name: {', '.join(names)}." if names else ""
        raise UserError(f"There is no model directory {ref}. If a Hub id is meant, write hf:NAME/MODEL.{suggestion}")
    return _download_from_hub(hub_id[1], **({"revision": hub_id[2]} | hub_options))


def _download_from_hub(repository: str, revision: str | None, **options: Any) -> Path:
    try:
        directory = Path(hf_hub_download(repository, CONFIG_FILE, revision=revision, **options)).parent
        # The directory's name is the commit hash, which pins the weights to the same commit as the config.
        hf_hub_download(repository, WEIGHTS_FILE, revision=directory.name, **options)
    except HUB_ERRORS as error:
        raise UserError(
            f"{repository}{f'@{revision}' if revision else ''} is not a local directory, and the Hub request failed "
            f"({type(error).__name__}). Check the name and the connection; for a private model, run `hf auth login`."
        ) from None
    return directory


def _download_from_url(ref: str, cache_directory: Path) -> Path:
    url, _, checksum = ref.partition("#sha256=")
    message = f"Add the file's checksum to {redact_url(url)}, as URL#sha256=<64 hexadecimal digits>."
    require(re.fullmatch(r"[0-9a-fA-F]{64}", checksum), message)
    directory = cache_directory / checksum.lower()
    if not directory.is_dir():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                archive_path = download_file(url, directory.with_suffix(".zip"), "sha256", checksum)
                _unpack_archive(archive_path, directory, redact_url(url))
                archive_path.unlink()
    return directory


def _unpack_archive(archive_path: Path, directory: Path, source_name: str) -> None:
    try:
        with ZipFile(archive_path) as archive, write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            config_names = [name for name in archive.namelist() if PurePosixPath(name).name == CONFIG_FILE]
            require(len(config_names) == 1, f"{source_name} contains {len(config_names)} models, not one.")
            for name in (CONFIG_FILE, WEIGHTS_FILE):
                member = archive.getinfo(config_names[0].removesuffix(CONFIG_FILE) + name)
                require(member.file_size < _MAX_UNPACKED_BYTES, f"{source_name} unpacks to more than 64 GB.")
                with archive.open(member) as source, (temporary_path / name).open("wb") as target:
                    copyfileobj(source, target)
    except (BadZipFile, KeyError):
        raise UserError(f"{source_name} is not a zip archive with {CONFIG_FILE} and {WEIGHTS_FILE}.") from None


def from_pretrained(ref: str | Path, bands: BandList | None = None, **hub_options: Any) -> Any:
    """Load a saved model in evaluation mode. Loading is strict and executes no code from the file.

    Args:
        ref: `bimim-tiny-s2`, a model or run directory, a Hub id such as `name/model` or `name/model@revision`, the URL
            of a zipped model directory followed by `#sha256=<checksum>`, `timm:<name>`, or a public checkpoint as
            `NAME` or `NAME:FILE`.
        bands: For an encoder, the input bands in channel order. The default is the bands it was trained on.
        **hub_options: huggingface_hub's `revision`, `cache_dir`, `token` and `local_files_only`.
    """
    if reference := parse_checkpoint_reference(ref):
        from bimim.pretrained import channel_mapping

        spec = channel_mapping.create_typical_spec(parse_bands(bands or reference.family.bands))
        return _import_checkpoint(reference, spec, ModelOptions(), None, hub_options).eval()
    if str(ref).startswith(TIMM_PREFIX):
        from bimim.pretrained import importers

        spec = importers.create_photo_input_spec(parse_bands(bands or "rgb"))
        return importers.import_timm(str(ref), spec, ModelOptions()).eval()
    model = load_model(resolve_model_directory(ref, **hub_options))
    if bands is None or (names := parse_bands(bands)) == model.bands:
        return model
    message = f"{ref} is fine-tuned on {', '.join(model.bands)}, in that order. For other bands, fine-tune it again."
    require(model.kind == "encoder", message)
    from bimim.pretrained import band_transfer

    return band_transfer.transfer_bands(model, names)


def is_imported(ref: str) -> bool:
    """Return whether `ref` is another project's weights, a timm model or a public checkpoint, and not a saved model."""
    return ref.startswith(TIMM_PREFIX) or bool(parse_checkpoint_reference(ref))


def _read_saved_config(ref: str) -> dict[str, Any] | None:
    """Return the config.json of `ref`, or None if `ref` is `random` or is imported."""
    return None if ref == RANDOM_INIT or is_imported(ref) else read_config(resolve_model_directory(ref))


def describe_normalization(ref: str) -> dict[str, str]:
    """Return a run's setting that identifies the normalisation of the saved model `ref`, or {} for another `ref`.

    Checkpoints hold no band statistics, so a run must not resume after `ref` was replaced by a model with others.
    """
    if not (config := _read_saved_config(ref)):
        return {}
    encoder = config["settings"]["encoder"]
    checksum = crc32(repr([encoder["input"][name] for name in ("mean", "std")]).encode())
    return {"model.normalization": f"{encoder.get('normalization', 'clip')} with --init's statistics {checksum:08x}"}


def read_model_bands(ref: str) -> list[str]:
    """Return the bands of a saved model or a public checkpoint without loading its weights, or else []."""
    if reference := parse_checkpoint_reference(ref):
        return reference.family.bands
    return config["settings"]["encoder"]["input"]["bands"] if (config := _read_saved_config(ref)) else []


def read_native_bands(ref: str) -> list[str]:
    """As `read_model_bands`, but [] for a spectral encoder, which has no input channels that must be filled."""
    config = _read_saved_config(ref)
    is_spectral = config and config["settings"]["encoder"].get("embedding") != NATIVE_EMBEDDING
    return [] if is_spectral else read_model_bands(ref)


def has_imported_weights(ref: str) -> bool:
    """Return whether `ref` is imported, or was trained further from a model that is."""
    encoder = config["settings"]["encoder"] if (config := _read_saved_config(ref)) else {"name": ref}
    return encoder.get("embedding") == NATIVE_EMBEDDING or is_imported(encoder["name"])


def has_encoder(ref: str | None) -> bool:
    """Return whether `ref` has weights for a BIMIM encoder."""
    if not ref or ref == RANDOM_INIT:
        return False
    return is_imported(ref) or read_config(resolve_model_directory(ref))["kind"] not in _ENCODERLESS_KINDS


def check_image_encoder(model: Any, ref: str) -> None:
    """Reject a loaded `model` that has no encoder of images."""
    require(model.kind not in _ENCODERLESS_KINDS, f"{ref} is {_ENCODERLESS_KINDS.get(model.kind)}.")


def check_checkpoint_options(name: str, options: ModelOptions) -> None:
    """Reject the `options` that contradict the public checkpoint `name`."""
    require(not options.timm.weights, f"--model.timm.weights is for timm:NAME. Write {name}:{options.timm.weights}.")
    require(not options.name, f"--model.name is {options.name}, but {name} has its own size. Pass --model.name null.")
    require(
        options.embedding in (None, NATIVE_EMBEDDING),
        f"--model.embedding is {options.embedding}, but {name} keeps its own stem. Pass --model.embedding native.",
    )


def _import_checkpoint(
    reference: CheckpointReference,
    spec: InputSpec,
    options: ModelOptions,
    image_size: int | None,
    hub_options: dict[str, Any],
    **timm_options: Any,
) -> Any:
    from bimim.pretrained import checkpoint_files, families, native_import

    check_checkpoint_options(reference.name, options)
    pretrained = families.convert_checkpoint(
        reference, checkpoint_files.fetch_checkpoint(reference, **hub_options), spec
    )
    return native_import.import_network(pretrained, spec, options, image_size, **timm_options)


def initialize_encoder(
    ref: str, options: ModelOptions, spec: InputSpec, image_size: int | None, **timm_options: Any
) -> Any:
    """Return the initial encoder of a training run, adapted to the bands of the data that `spec` describes."""
    from bimim.models.encoders import build_encoder
    from bimim.pretrained import band_transfer, importers

    if ref == RANDOM_INIT:
        overrides = {name: getattr(options, name) for name in _ARCHITECTURE_OPTIONS}
        config = EncoderConfig.create_for_size(options.name or "vit_nano", spec, image_size=image_size, **overrides)
        return build_encoder(config, **timm_options)
    if reference := parse_checkpoint_reference(ref):
        return _import_checkpoint(reference, spec, options, image_size, {}, **timm_options)
    if ref.startswith(TIMM_PREFIX):
        encoder = importers.import_timm(ref, spec, options, image_size, **timm_options)
        message = f"--model.name is {options.name}, but {ref} has another size. Pass --model.name null."
        require(options.name is None or encoder.config.has_size(options.name), message)
        return encoder
    model = from_pretrained(ref)
    check_image_encoder(model, ref)
    source = model.encoder
    for name in ("name", *_ARCHITECTURE_OPTIONS):
        requested, saved, flag = getattr(options, name), getattr(source.config, name), format_flag(f"model.{name}")
        require(
            requested in (None, saved) or (name == "name" and source.config.has_size(requested)),
            f"{flag} is {requested}, but {ref} has {saved}. "
            f"Pass {flag} {shlex.quote(str(saved))}, or choose a recipe for that model.",
        )
    log.info(f"Loaded all {len(source.state_dict())} encoder tensors from {redact_url(ref)}.")
    if source.config.embedding == NATIVE_EMBEDDING:
        return band_transfer.transfer_native_bands(source, spec.bands, spec, options.statistics, **timm_options)
    is_shifted = options.statistics == "auto" and band_transfer.has_distribution_shift(spec, source.config.input)
    if use_data_statistics := is_shifted or options.statistics == "data":
        log.info("The bands are normalised by this data's statistics, not by the model's (--model.statistics).")
    return band_transfer.transfer_bands(source, spec.bands, spec, use_data_statistics, **timm_options)
