"""Any timm network with feature maps as a `FeatureBackbone`, behind an adapter from raw bands to its input channels.

Shapes: B images, C bands, K channels of the network, H x W pixels, h x w locations, D features.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from math import isqrt
from typing import Any, NamedTuple, Self

import timm
import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from timm.models import ConvNeXt, ResNet, SwinTransformer, VisionTransformer, group_parameters
from torch import Tensor, nn

from bimim.errors import UserError, require
from bimim.models.embeddings import BandNormalization
from bimim.models.native_config import NativeConfig, NetworkArchitecture
from bimim.models.serialization import save_pretrained

_BAND_GAIN_SCALE = 0.1  # in standard deviations of a channel, so that --optimizer.gain-lr suits every network


class MaskedValues(NamedTuple):
    """The input of a native encoder in pretraining."""

    pixels: Tensor  # (B, C, H, W), normalised and unmasked, as the target of the reconstruction
    raw: Tensor  # (B, C, H, W), with NaN for masked pixels


class InputAdapter(nn.Module):
    """Maps raw bands to the channels that the network was pretrained on. Nodata becomes a channel's pretraining mean.

    `band_gain` (C, K) adds a learnt mixture of all bands, which starts at zero. Training can thereby use a band that
    the network never had, and estimate a channel that the imagery lacks.
    """

    def __init__(self, config: NativeConfig) -> None:
        super().__init__()
        bands, network_input, sources = config.input.bands, config.network_input, config.sources
        self.stride, self.fixed_size = config.stride, config.architecture.fixed_size
        self.is_quantized, self.normalise = network_input.is_quantized, BandNormalization(config.input)
        self.band_gain = nn.Parameter(torch.zeros(len(bands), len(sources)))
        indices = [bands.index(source.band) if source.band else 0 for source in sources]
        self.band_indices = nn.Buffer(torch.tensor(indices), persistent=False)
        columns = (
            [source.gain if source.band else torch.nan for source in sources],  # NaN selects the mean
            [source.shift for source in sources],
            *(network_input.spec.mean, network_input.spec.std, network_input.offset, network_input.divisor),
        )
        self.constants = nn.Buffer(torch.tensor(columns, dtype=torch.float32)[..., None, None], persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        """Return (B, K, H, W), padded to a multiple of the stride, and resized if the network has a fixed size."""
        gain, shift, mean, std, offset, divisor = self.constants.unbind()
        raw = raw.to(mean.dtype)
        if raw.ndim == 4 and (raw.shape[2] % self.stride or raw.shape[3] % self.stride):
            raw = F.pad(raw, (0, -raw.shape[3] % self.stride, 0, -raw.shape[2] % self.stride), value=torch.nan)
        mixture = F.conv2d(self.normalise(raw), self.band_gain.T[..., None, None])
        values = raw.index_select(1, self.band_indices) * gain + shift
        channels = (torch.where(values.isfinite(), values, mean) - offset) / divisor
        if self.is_quantized:
            channels = (255 * channels).clamp(0, 255).floor() / 255
        channels = channels + _BAND_GAIN_SCALE * std / divisor * mixture
        if self.fixed_size and channels.shape[2:] != (self.fixed_size, self.fixed_size):
            return F.interpolate(channels, (self.fixed_size, self.fixed_size), mode="bilinear")
        return channels


class GroupedStem(nn.Module):
    """A ViT stem with one convolution and one set of tokens for each run of channels, in place of timm's `PatchEmbed`.

    The groups share `pos_embed`. To timm, their maps appear as one map in which they lie below each other.
    """

    def __init__(self, group_sizes: list[int], img_size: int, patch_size: int, embed_dim: int, **_: Any) -> None:
        super().__init__()
        self.group_sizes, self.patch_size = group_sizes, (patch_size, patch_size)
        self.grid_size = (img_size // patch_size,) * 2
        self.num_patches = self.grid_size[0] ** 2
        self.proj = nn.ModuleList(nn.Conv2d(size, embed_dim, patch_size, patch_size) for size in group_sizes)
        self.pos_embed = nn.Parameter(torch.zeros(1, self.num_patches, embed_dim))

    def dynamic_feat_size(self, size: tuple[int, int]) -> tuple[int, int]:
        return len(self.group_sizes) * size[0] // self.patch_size[0], size[1] // self.patch_size[1]

    def forward(self, channels: Tensor) -> Tensor:
        maps = [layer(group) for layer, group in zip(self.proj, channels.split(self.group_sizes, 1), strict=True)]
        positions = resample_abs_pos_embed(self.pos_embed, [*maps[0].shape[2:]], [*self.grid_size], 0)
        return torch.cat([features.flatten(2).mT + positions for features in maps], 1)


def build_network(architecture: NetworkArchitecture, drop_path_rate: float = 0.0) -> Any:
    """Return the timm network `architecture` with random weights and no classifier. It needs no download."""
    name, arguments = architecture.name, dict(architecture.arguments)
    require(timm.is_model(name), f"timm {timm.__version__} has no model {name}. Upgrade timm.")
    if architecture.group_sizes:
        arguments |= {"embed_layer": partial(GroupedStem, architecture.group_sizes), "pos_embed": "none"}
    try:
        network = timm.create_model(name, num_classes=0, drop_path_rate=drop_path_rate or None, **arguments)
    except TypeError as error:
        if "drop_path_rate" not in str(error):
            raise
        raise UserError(f"{name} has no stochastic depth. Pass --drop-path 0.") from None
    if architecture.stem_padding:
        network.patch_embed.proj.padding = (architecture.stem_padding,) * 2
    for module in network.modules():
        if architecture.norm_epsilon and isinstance(module, nn.LayerNorm):
            module.eps = architecture.norm_epsilon
    return network


class NativeEncoder(nn.Module):
    """A timm network with its own stem. It takes raw values (B, C, H, W) of any size, with NaN for nodata.

    Batch norm layers always use their pretrained statistics. A sample's features therefore depend neither on its
    batch nor on the number of ranks, and the training step has no collective inside the forward pass.
    """

    kind = "encoder"
    save_pretrained = save_pretrained

    def __init__(self, config: NativeConfig, network: Any = None, drop_path_rate: float = 0.0) -> None:
        """`network` is the result of `build_network`, if the caller has it already."""
        super().__init__()
        self.config, self.bands, self.patch_embed = config, config.input.bands, InputAdapter(config)
        self.network: Any = network or build_network(config.architecture, drop_path_rate)
        self.feature_info, self.num_features = self.network.feature_info, self.network.num_features
        token_width = self.num_features * (1 + config.class_token)
        self.pooled_feature_count = token_width if config.has_tokens else self.network.head_hidden_size
        # Other networks may copy from the host in their forward pass, as DINOv3 does, which a CUDA graph forbids.
        self.is_capturable = isinstance(self.network, VisionTransformer | SwinTransformer | ResNet | ConvNeXt)
        self._is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        self._group_count = len(config.architecture.group_sizes) or 1
        self.train()

    @property
    def encoder(self) -> Self:
        """The encoder itself, so that `model.encoder` is defined for every saved model."""
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, raw: Tensor) -> Tensor:
        return self.compute_pooled_features(raw)

    def compute_tokens(self, image: Tensor | MaskedValues) -> Tensor:
        """Return the last stage's tokens (B, N, D), with the class token first if there is one, and no registers."""
        raw = image.raw if isinstance(image, MaskedValues) else image
        channels, stride = self.patch_embed(raw), self.config.stride
        features = self.network.forward_features(channels)
        if self.config.has_tokens:
            shape = (self._group_count * channels.shape[2] // stride, channels.shape[3] // stride)
            feature_map = features[:, -shape[0] * shape[1] :].mT.unflatten(2, shape)
        else:
            feature_map = features.permute(0, 3, 1, 2) if self._is_channels_last else features
        tokens = self._fit_map(feature_map, raw, stride).flatten(2).mT
        return torch.cat([features[:, :1], tokens], 1) if self.config.class_token else tokens

    def reshape_to_map(self, tokens: Tensor, height: int, width: int) -> Tensor:
        """Return the patch `tokens` of an image of `height` x `width` pixels as (B, h, w, D)."""
        return tokens[:, self.config.class_token :].unflatten(1, _count_cells((height, width), self.config.stride))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Return a ViT's mean patch token and class token, or the output of another network's own pooling head."""
        if not self.config.has_tokens:
            column = tokens[:, :, None] if self._is_channels_last else tokens.mT[..., None]
            return self.network.forward_head(column, pre_logits=True)
        pooled = torch.stack([tokens[:, 1:].mean(1), tokens[:, 0]], 1) if self.config.class_token else tokens.mean(1)
        norm = getattr(self.network, "fc_norm", None)  # such a network normalises after pooling, and not before
        return (pooled if norm is None else norm(pooled)).flatten(1)

    def compute_feature_map(self, raw: Tensor) -> Tensor:
        return self.reshape_to_map(self.compute_tokens(raw), raw.shape[2], raw.shape[3])

    def compute_pooled_features(self, raw: Tensor) -> Tensor:
        if self.config.has_tokens:
            return self.pool_tokens(self.compute_tokens(raw))
        return self.network.forward_head(self.network.forward_features(self.patch_embed(raw)), pre_logits=True)

    def forward_intermediates(self, raw: Tensor, indices: list[int], norm: bool = False, **_: Any) -> list[Tensor]:
        """Return only the maps (B, D, h, w) of the entries `indices` of `feature_info`. An index may repeat."""
        unique_indices, config = sorted({*indices}), self.config
        norm = norm and not (config.has_tokens and config.patch_size < config.stride)  # it has one norm, of one width
        maps = self.network.forward_intermediates(
            self.patch_embed(raw), indices=unique_indices, norm=norm, intermediates_only=True
        )
        strides = [self.feature_info[index]["reduction"] for index in indices]
        levels = zip((maps[unique_indices.index(index)] for index in indices), strides, strict=True)
        return [self._fit_map(feature_map, raw, stride) for feature_map, stride in levels]

    def _fit_map(self, feature_map: Tensor, raw: Tensor, stride: int) -> Tensor:
        """Average the groups of `feature_map` (B, D, h, w), and give it one cell for each `stride` pixels of `raw`."""
        if self._group_count > 1:
            feature_map = feature_map.unflatten(2, (self._group_count, -1)).mean(2)
        padded_size = [count * self.config.stride for count in _count_cells(raw.shape[2:], self.config.stride)]
        if feature_map.shape[2:] != (padded_shape := _count_cells(padded_size, stride)):
            feature_map = F.adaptive_avg_pool2d(feature_map, padded_shape)
        row_count, column_count = _count_cells(raw.shape[2:], stride)
        return feature_map[..., :row_count, :column_count]

    def get_attribution_layer(self) -> nn.Module:
        """Return the last layer whose output at every location influences all of the pooled features."""
        layer = self.network.get_submodule(self.feature_info[-1]["module"])
        return getattr(layer, "norm1", layer) if self.config.has_tokens else layer

    def convert_to_map(self, features: Tensor) -> Tensor:
        """Return the output of `get_attribution_layer` for a square image as (B, h, w, D)."""
        if features.ndim == 4:
            return features if self._is_channels_last else features.permute(0, 2, 3, 1)
        size = isqrt((features.shape[1] - getattr(self.network, "num_prefix_tokens", 0)) // self._group_count)
        return features[:, -self._group_count * size**2 :].unflatten(1, (self._group_count, size, size)).mean(1)

    def get_settings(self) -> dict[str, Any]:
        return {"encoder": asdict(self.config)}

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        layer_indices = group_parameters(self.network, self.network.group_matcher(coarse=coarse), reverse=True)
        return lambda name: layer_indices[name.removeprefix("network.")] if name.startswith("network.") else 0

    def no_weight_decay(self) -> set[str]:
        return {"patch_embed.band_gain", *getattr(self.network, "no_weight_decay", set)()}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        try:
            self.network.set_grad_checkpointing(enable)
        except AssertionError:  # how timm reports it
            raise UserError(f"{self.config.name} does not support --gradient-checkpointing. Omit it.") from None


def _count_cells(size: Sequence[int], stride: int) -> tuple[int, int]:
    return -(-size[0] // stride), -(-size[1] // stride)
