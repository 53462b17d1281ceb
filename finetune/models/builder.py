"""Checks the model options, builds task-specific networks, loads teachers, and selects the trainable parameters."""

import logging
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import timm
import torch
from timm.models import SwinTransformer, VisionTransformer
from torch import Tensor, nn

from bimim.bands import DEFAULT_BANDS
from bimim.errors import UserError, format_truncated_list, import_extra, require
from bimim.models.config import EncoderConfig, InputSpec
from bimim.models.native_config import parse_encoder_config
from bimim.models.serialization import is_model_complete, read_config
from bimim.pretrained.catalog import parse_checkpoint_reference
from bimim.pretrained.checkpoint_files import fetch_checkpoint
from bimim.pretrained.loading import (
    check_checkpoint_options,
    from_pretrained,
    has_encoder,
    initialize_encoder,
    is_imported,
    resolve_model_directory,
)
from bimim.pretrained.options import RANDOM_INIT, TIMM_PREFIX, ModelOptions
from bimim.training.optimizer import get_layer_indices
from finetune.models.networks.base import NetworkConfig
from finetune.models.networks.registry import NETWORKS, NetworkOptions
from finetune.models.networks.spectra import Projection
from finetune.models.task_models import HeadConfig, InputMode, Specialist, TaskModel, load_task_model

log = logging.getLogger("bimim.finetune")
_LORA_MODULES = r".*\.(attn\.(qkv|proj)|mlp\.fc[12])"
_TRANSFORMER_MODULES = ("vision_transformer", "deit", "eva", "swin_transformer")
_PER_BAND_PARAMETERS = ("band_gain", "band_code")


def check_model_names(ref: str, options: ModelOptions) -> None:
    """Reject an unknown or unavailable model, and `options` that contradict `ref`, before any data is read."""
    spec, expected = InputSpec.create_nominal([*DEFAULT_BANDS]), None
    if options.name and not options.name.startswith(TIMM_PREFIX):
        expected = EncoderConfig.create_for_size(options.name, spec)
    if reference := parse_checkpoint_reference(ref):
        check_checkpoint_options(reference.name, options)
        fetch_checkpoint(reference)
    elif not ref.startswith(TIMM_PREFIX):
        if has_encoder(ref) and _contradicts_saved_encoder(ref, options):
            initialize_encoder(ref, options, spec, None)  # raises the error that names the option
    elif ":" not in (name := ref.removeprefix(TIMM_PREFIX)):  # `hf-hub:` names are not registered
        require(timm.is_model(name), f"Cannot load {ref}: Unknown model. `timm.list_models()` gives the names.")
        if expected and not _has_timm_size(name, expected):
            raise UserError(f"--model.name is {expected.name}, but {ref} has another size. Pass --model.name null.")


def has_resizable_patches(ref: str) -> bool:
    """Return whether --model.patch-size can choose the patch size of `ref`: a new or an imported ViT or Swin."""
    reference = parse_checkpoint_reference(ref)
    name = reference.checkpoint.architecture if reference else ref.removeprefix(TIMM_PREFIX)
    is_transformer = ":" in name or timm.models.is_model_in_modules(name, _TRANSFORMER_MODULES)
    return ref == RANDOM_INIT or (is_imported(ref) and is_transformer)


def _has_timm_size(name: str, expected: EncoderConfig) -> bool:
    with torch.device("meta"):
        model: Any = timm.create_model(name.partition(".")[0])  # without the weights' tag
    if not isinstance(model, VisionTransformer | SwinTransformer):
        return False
    stages: Any = model.layers if isinstance(model, SwinTransformer) else [model]
    return (model.embed_dim, [len(stage.blocks) for stage in stages]) == (expected.width, expected.depths)


def _contradicts_saved_encoder(ref: str, options: ModelOptions) -> bool:
    saved = parse_encoder_config(read_config(resolve_model_directory(ref))["settings"]["encoder"])
    has_name = options.name in (None, saved.name) or saved.has_size(str(options.name))
    has_embedding = options.embedding in (None, saved.embedding) and options.patch_size in (None, saved.patch_size)
    return not (has_name and has_embedding)


def build_specialist(
    options: NetworkOptions,
    spec: InputSpec,
    head: HeadConfig,
    input_mode: InputMode,
    images: Tensor,
    pixels: list[Tensor],
) -> Specialist:
    """Build `options.network`, and fit its statistics to the training `images` (B, C, H, W).

    Its projection is fitted to `pixels`: spectra (N, C), and the spectra of their right neighbours.
    """
    name, network_class = str(options.network), NETWORKS[str(options.network)]
    require(
        input_mode == "window" or not network_class.WINDOW_ONLY,
        f"--network {name} is not for the task {head.task}. Use --config {name}.",
    )
    projection = Projection.fit_to_pixels(spec.bands, pixels[0], pixels[1], options.spectra)
    config = NetworkConfig(
        name=name,
        input=spec,
        components=projection.widths[0],
        window=head.image_size,
        outputs=len(head.classes),
        dense=input_mode == "dense",
        options=asdict(getattr(options, name)),
    )
    network = network_class(config)
    network.projection = projection
    network.fit_statistics(projection(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
    return Specialist(network, head, input_mode)


def load_specialist_weights(model: Specialist, ref: str) -> None:
    """Load the trained network `ref`, with its scaling and PCA. If its classes differ, the head stays as it is."""
    source, config = from_pretrained(ref), model.encoder.config
    source_config = source.encoder.config
    require(
        (source_config.name, source.bands, source_config.input.units) == (config.name, model.bands, config.input.units),
        f"{ref} is not a {config.name} for the same bands and units, so it cannot be continued. Omit --init.",
    )
    source_state, state = source.state_dict(), model.state_dict()
    has_same_classes = (source.config.codes, source.config.classes) == (model.config.codes, model.config.classes)
    names = [name for name in state if has_same_classes or "head" not in name]
    require(
        all(name in source_state and source_state[name].shape == state[name].shape for name in names),
        f"{ref} has other sizes than this recipe. Start from its own settings, with --config RUN/config.yaml.",
    )
    model.load_state_dict(state | {name: source_state[name] for name in names})
    log.info(f"Loaded {len(names)} of {len(state)} tensors from {ref}.")


def select_trainable_parameters(model: TaskModel, frozen_count: int, lora_rank: int | None) -> Callable[[], object]:
    """Freeze the first `frozen_count` blocks, and add LoRA adapters. Returns a function that merges the adapters."""
    if not (frozen_count or lora_rank):
        return lambda: None
    require(not isinstance(model, Specialist), "--freeze and --lora-rank are for BIMIM's encoders, not for --network.")
    encoder, block_count, adapted = model.encoder, max(get_layer_indices(model.encoder).values()), None
    require(frozen_count <= block_count, f"--freeze is {frozen_count}, but the encoder has {block_count} blocks.")
    if lora_rank:
        peft = import_extra("peft", "lora")
        config = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=_list_lora_targets(encoder))
        adapted = peft.get_peft_model(encoder, config)
    layer_indices = get_layer_indices(encoder)
    for name, parameter in encoder.named_parameters():
        if name.endswith(_PER_BAND_PARAMETERS):  # if these were frozen, new bands could not be learned
            parameter.requires_grad = True
        elif frozen_count and layer_indices[parameter] <= frozen_count:
            parameter.requires_grad = False
    return adapted.merge_and_unload if adapted else lambda: None


def _list_lora_targets(encoder: Any) -> list[str]:
    """Return the attention and MLP layers or, in a network without any, the ungrouped convolutions after the stem."""
    modules = dict(encoder.named_modules())
    layer_indices: dict[Any, int] = get_layer_indices(encoder)
    return [name for name in modules if re.fullmatch(_LORA_MODULES, name)] or [
        name
        for name, module in modules.items()
        if type(module) is nn.Conv2d and module.groups == 1 and layer_indices[module.weight]
    ]


def check_teacher_task(ref: str, task_name: str) -> None:
    """Reject a teacher `ref` that is not a fine-tuned model for `task_name`, before any data is read."""
    head = None
    if not is_imported(ref) and is_model_complete(directory := resolve_model_directory(ref)):
        head = read_config(directory).get("settings", {}).get("head")
    teacher_task = head["task"] if head else load_task_model(ref).config.task  # loading raises an error with the cause
    require(teacher_task == task_name, f"The teacher {ref} is for {teacher_task}, but the data is for {task_name}.")


def load_teacher(ref: str, student: TaskModel, data_name: str) -> TaskModel:
    """Load the frozen teacher `ref`, which must have the classes, units and processing level of `student`."""
    teacher = load_task_model(ref).requires_grad_(False)
    require(
        (teacher.config.codes, teacher.config.classes) == (student.config.codes, student.config.classes),
        f"The teacher {ref} has the classes {teacher.config.classes}, but the data has {student.config.classes}.",
    )
    spec, teacher_spec = student.encoder.config.input, teacher.encoder.config.input
    units = spec.select_bands(teacher.bands, data_name).units
    require(units == teacher_spec.units, f"The teacher {ref} takes other units than the data's {units[0]}.")
    require(
        not teacher_spec.levels or {*spec.levels} <= {*teacher_spec.levels},
        f"The teacher {ref} was trained on the processing level {format_truncated_list(teacher_spec.levels)}, but "
        f"{data_name} has {format_truncated_list(spec.levels)}. Choose a teacher of that level.",
    )
    return teacher
