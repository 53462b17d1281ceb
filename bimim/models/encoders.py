"""timm's ViT and Swin with a spectral embedding. They take raw values (B, C, H, W), with NaN for nodata."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import build_sincos2d_pos_embed
from timm.models import SwinTransformer, VisionTransformer, checkpoint_seq
from torch import Tensor, nn

from bimim.bands import DEFAULT_BANDS, BandList, parse_bands
from bimim.models.config import MODEL_SIZES, Embedding, EncoderConfig, InputSpec
from bimim.models.embeddings import MaskedImage, build_embedding
from bimim.models.native import NativeEncoder
from bimim.models.native_config import NativeConfig, parse_encoder_config
from bimim.models.serialization import save_pretrained
from bimim.runtime.cpu_tuning import use_fast_cpu_kernels

_UNDECAYED_PARAMETERS = {"patch_embed.band_code", "patch_embed.band_gain", "patch_embed.mask_token"}


class _SpectralEncoder:
    """The mixin that makes a timm model a `FeatureBackbone`."""

    kind = "encoder"
    save_pretrained = save_pretrained
    patch_embed: Any
    num_features: int

    def __init__(self, config: EncoderConfig, **timm_options: Any) -> None:
        super().__init__(  # type: ignore[call-arg]
            img_size=config.image_size,
            patch_size=config.patch_size,
            in_chans=len(config.input.bands),
            embed_dim=config.width,
            embed_layer=lambda **_: build_embedding(config),
            **{"num_classes": 0} | timm_options,
        )
        self.config, self.bands = config, config.input.bands
        self.pooled_feature_count = self.num_features * (1 + config.class_token)

    @property
    def encoder(self) -> Any:
        """The encoder itself, so that `model.encoder` is defined for every saved model."""
        return self

    def forward_features(self, *inputs: Any, **options: Any) -> Tensor:
        with use_fast_cpu_kernels(self.patch_embed.normalise.mean.device, not torch.is_grad_enabled()):
            return super().forward_features(*inputs, **options)  # type: ignore[misc]

    def compute_tokens(self, image: Tensor | MaskedImage) -> Tensor:
        """Return the last stage's tokens (B, N, D), with the class token first if there is one."""
        return self.forward_features(image).flatten(1, -2)

    def reshape_to_map(self, tokens: Tensor, height: int, width: int) -> Tensor:
        """Return the patch `tokens` of an image of `height` x `width` pixels as (B, h, w, D)."""
        stride = self.config.stride
        return tokens[:, self.config.class_token :].unflatten(1, (-(-height // stride), -(-width // stride)))

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Return the mean patch token of each image, concatenated with the class token if there is one."""
        return torch.cat([tokens[:, 1:].mean(1), tokens[:, 0]], 1) if self.config.class_token else tokens.mean(1)

    def compute_feature_map(self, raw: Tensor) -> Tensor:
        return self.reshape_to_map(self.compute_tokens(raw), raw.shape[2], raw.shape[3])

    def compute_pooled_features(self, raw: Tensor) -> Tensor:
        return self.pool_tokens(self.compute_tokens(raw))

    def get_settings(self) -> dict[str, Any]:
        return {"encoder": asdict(self.config)}

    def no_weight_decay(self) -> set[str]:
        return super().no_weight_decay() | _UNDECAYED_PARAMETERS  # type: ignore[misc]


class SpectralViT(_SpectralEncoder, VisionTransformer):
    def __init__(self, config: EncoderConfig, **timm_options: Any) -> None:
        options = {"global_pool": "avg", "fc_norm": False, "weight_init": "moco"} | timm_options
        architecture = {"depth": config.depths[0], "num_heads": config.heads, "class_token": config.class_token}
        super().__init__(config, dynamic_img_size=True, **architecture, **options)
        with torch.no_grad():
            sinusoids = build_sincos2d_pos_embed(list(self.patch_embed.grid_size), config.width, temperature=100)
            self.pos_embed[0, self.num_prefix_tokens :] = 0.2 * sinusoids

    def _pos_embed(self, x: Tensor) -> Tensor:
        """As in timm, but training resamples `pos_embed` by two matrices: timm's CUDA backward pass is serial."""
        grid_size, prefix_count = self.patch_embed.grid_size, self.num_prefix_tokens
        if not self.training or x.shape[1:3] == grid_size or self.no_embed_class or self.reg_token is not None:
            return super()._pos_embed(x)
        y_matrix, x_matrix = (_build_resampling_matrix(grid_size[axis], x.shape[axis + 1], x.device) for axis in (0, 1))
        # Sums of products stay in float32 under autocast, unlike matrix multiplications.
        positions = (y_matrix[:, :, None, None] * self.pos_embed[0, prefix_count:].unflatten(0, grid_size)).sum(1)
        tokens = (x + (x_matrix[:, :, None] * positions[:, None]).sum(2)).flatten(1, 2)
        if prefix_count:
            tokens = torch.cat([(self.cls_token + self.pos_embed[:, :1]).expand(len(x), -1, -1), tokens], 1)
        return self.pos_drop(tokens)

    def compute_sparse_tokens(self, image: MaskedImage, token_count: int, block_count: int) -> Tensor:
        """As `compute_tokens`, but the first `block_count` blocks get the `token_count` least masked locations only."""
        embedded, prefix_count = self._pos_embed(self.patch_embed(image)), self.num_prefix_tokens
        visible_counts = F.pad(image.visible.sum(1).flatten(1), (prefix_count, 0), value=len(self.bands) + 1)
        indices = visible_counts.argsort(dim=1, descending=True, stable=True)[:, : prefix_count + token_count]
        indices = indices[..., None].expand(-1, -1, self.embed_dim)
        sparse_tokens = self._run_blocks(self.blocks[:block_count], embedded.gather(1, indices))
        return self.norm(self._run_blocks(self.blocks[block_count:], embedded.scatter(1, indices, sparse_tokens)))

    def _run_blocks(self, blocks: nn.Sequential, tokens: Tensor) -> Tensor:
        return checkpoint_seq(blocks, tokens) if self.grad_checkpointing else blocks(tokens)


def _build_resampling_matrix(old_size: int, new_size: int, device: torch.device) -> Tensor:
    identity = torch.eye(old_size, device=device)[None, None]
    return F.interpolate(identity, (new_size, old_size), mode="bicubic", antialias=True)[0, 0]


class SpectralSwin(_SpectralEncoder, SwinTransformer):
    def __init__(self, config: EncoderConfig, **timm_options: Any) -> None:
        head_counts = tuple(config.heads * 2**stage for stage in range(len(config.depths)))
        architecture = {"depths": tuple(config.depths), "num_heads": head_counts, "window_size": config.window}
        super().__init__(config, strict_img_size=False, **architecture, **{"drop_path_rate": 0.0} | timm_options)


class GroupedViT(SpectralViT):
    """Attends over one token for each band group and location, and returns each location's mean over the groups."""

    def _pos_embed(self, groups: Tensor) -> Tensor:
        tokens = super()._pos_embed(groups.flatten(0, 1)).unflatten(0, groups.shape[:2])  # (B, G, prefix + N, D)
        prefix_count = self.num_prefix_tokens
        return torch.cat([tokens[:, 0, :prefix_count], tokens[:, :, prefix_count:].flatten(1, 2)], 1)

    def compute_tokens(self, image: Tensor | MaskedImage) -> Tensor:
        tokens, prefix_count = super().compute_tokens(image), self.num_prefix_tokens
        if self.training and not isinstance(self.patch_drop, nn.Identity):
            return tokens  # after token dropout the locations are unknown, and the tokens are only pooled
        group_tokens = tokens[:, prefix_count:].unflatten(1, (len(self.patch_embed.groups), -1))
        return torch.cat([tokens[:, :prefix_count], group_tokens.mean(1)], 1)


SpectralEncoder = SpectralViT | SpectralSwin
Encoder = SpectralEncoder | NativeEncoder


def build_encoder(config: EncoderConfig, **timm_options: Any) -> SpectralEncoder:
    vit_class = GroupedViT if config.embedding == "grouped" else SpectralViT
    return (SpectralSwin if config.window else vit_class)(config, **timm_options)


def restore_encoder(encoder: dict[str, Any]) -> Encoder:
    """Build an encoder with random weights from the `settings` of a config.json."""
    config = parse_encoder_config(encoder)
    return NativeEncoder(config) if isinstance(config, NativeConfig) else build_encoder(config)


def list_models() -> list[str]:
    """Return the names that `create_model` accepts."""
    return list(MODEL_SIZES)


def create_model(
    name: str,
    bands: BandList = DEFAULT_BANDS,
    embedding: Embedding = "see-gain",
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    image_size: int | None = None,
    patch_size: int | None = None,
    **timm_options: Any,
) -> SpectralEncoder:
    """Create an encoder with random weights.

    Args:
        name: One of `list_models()`.
        bands: The input bands in channel order, or a preset.
        embedding: `see` (the reference form), `see-gain`, or for ablations `unshared`, `stacked` or `grouped`.
        mean: Each band's mean, in raw values. The default range is 0 to 5000 for reflectance, 0 to 255 for RGB and
            -30 to 0 dB for radar.
        std: Each band's standard deviation, in raw values.
        image_size: The typical input size in pixels. Any other size works too.
        patch_size: The patch size in pixels.
        **timm_options: Arguments of timm's model class, such as `drop_path_rate`.
    """
    spec = InputSpec.create_nominal(parse_bands(bands))
    mean, std = spec.mean if mean is None else mean, spec.std if std is None else std
    spec = replace(spec, mean=[*map(float, mean)], std=[*map(float, std)])
    overrides = {"embedding": embedding, "image_size": image_size, "patch_size": patch_size}
    return build_encoder(EncoderConfig.create_for_size(name, spec, **overrides), **timm_options)
