"""SpectralFormer (Hong et al., IEEE TGRS 2022): a transformer whose tokens are bands.

Shapes: B pixels, C bands, P pixels in a window, N tokens, D features.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from bimim.errors import require, require_positive
from finetune.models.networks import base
from finetune.models.networks.base import Network, NetworkConfig


@dataclass(kw_only=True)
class SpectralFormerOptions:
    """SpectralFormer. The defaults are the paper's; --window 1 is its pixel-wise form and 7 its patch-wise form."""

    group: int = 3
    """The odd number of adjacent bands in a token. 1 disables the group-wise spectral embedding (GSE)."""
    caf: Literal["tokens", "gated", "none"] = "tokens"
    """Cross-layer fusion: `tokens` mixes tokens as in the paper, and `gated` learns a gate for each feature."""
    width: int = 64
    depth: int = 5
    heads: int = 4
    mlp_width: int = 8
    dropout: float = 0.1
    wrap: bool = True
    """Pad the spectrum circularly. If false, there are fewer tokens than bands."""
    class_token: bool = True
    """If false, the head takes the mean token."""
    post_norm: bool = False
    """Apply the norm after each residual sum, and use ReLU."""
    masked_steps: int = 0
    """The number of steps of masked-band pretraining, without labels, before fine-tuning."""
    masked_share: float = 0.2
    """The fraction of the bands that is masked in those steps."""

    def __post_init__(self) -> None:
        require_positive(self, "group", "width", "depth", "heads", "mlp_width", prefix="spectralformer.")
        base.require_dropout_rates(self, "dropout", prefix="spectralformer.")
        require(self.group % 2, f"--spectralformer.group must be odd, not {self.group}.")
        require(self.width % self.heads == 0, f"{self.heads} heads do not divide the width {self.width}.")
        require(0 < self.masked_share < 1, "--spectralformer.masked-share must lie between 0 and 1.")
        require(self.masked_steps >= 0, "--spectralformer.masked-steps must not be negative.")
        require(self.wrap or not self.masked_steps, "Masked bands need a token each: pass --spectralformer.wrap true.")


class Block(nn.Module):
    def __init__(self, options: SpectralFormerOptions) -> None:
        super().__init__()
        width, self.head_count, self.post_norm = options.width, options.heads, options.post_norm
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.merge = nn.Sequential(nn.Linear(width, width), base.Dropout(options.dropout))
        self.mlp = base.build_mlp(width, options.mlp_width, options.dropout, nn.ReLU if self.post_norm else nn.GELU)

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        """Compute only the first `query_count` output tokens. They attend to all `tokens`."""
        inputs = tokens if self.post_norm else self.norm1(tokens)
        query, key, value = self.query(inputs[:, :query_count]), self.key(inputs), self.value(inputs)
        tokens = tokens[:, :query_count] + self.merge(base.compute_attention(self.head_count, query, key, value))
        if self.post_norm:
            tokens = self.norm1(tokens)
            return self.norm2(tokens + self.mlp(tokens))
        return tokens + self.mlp(self.norm2(tokens))


class TokenFusion(nn.Linear):
    """CAF: the paper's 1 x 2 convolution with one channel for each token, as one matmul over the whole batch."""

    def forward(self, current: Tensor, earlier: Tensor) -> Tensor:  # type: ignore[override]
        stacked = torch.cat([current.transpose(0, 1), earlier.transpose(0, 1)]).flatten(1)  # (2 N, B D)
        mixed = torch.addmm(self.bias[:, None], self.weight, stacked)
        return mixed.unflatten(1, (len(current), -1)).transpose(0, 1).contiguous()


class GatedFusion(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.norm = nn.Parameter(torch.zeros(2, width)), nn.LayerNorm(width)

    def forward(self, current: Tensor, earlier: Tensor) -> Tensor:
        weights = self.gate.softmax(0)
        return self.norm(weights[0] * earlier + weights[1] * current)


class SpectralFormer(Network):
    Options = SpectralFormerOptions

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        options, band_count, width = self.options, sum(self.source_widths), self.options.width
        require(band_count >= options.group, f"Groups of {options.group} need that many bands, not {band_count}.")
        length = band_count - (options.group - 1) * (not options.wrap) + options.class_token
        self.embed = nn.Linear(options.group * config.window**2, width)
        self.class_token = nn.Parameter(torch.randn(1, 1, width)) if options.class_token else None
        self.position, self.dropout = nn.Parameter(torch.randn(length, width)), base.Dropout(options.dropout)
        self.blocks = nn.ModuleList(Block(options) for _ in range(options.depth))
        self.fusions = nn.ModuleDict()  # the key is the number of preceding blocks
        if options.caf == "tokens":
            self.fusions.update({str(depth): TokenFusion(2 * length, length) for depth in range(2, options.depth)})
        elif options.caf == "gated":
            self.fusions.update({str(depth): GatedFusion(width) for depth in range(2, options.depth + 1, 2)})
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.outputs))

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.encode_tokens(features, 1 if self.options.class_token else None).mean(1))

    def encode_tokens(self, features: Tensor, token_count: int | None = None) -> Tensor:
        """Return the first `token_count` tokens after the last block."""
        bands, padding = features.flatten(2), self.options.group // 2
        if padding and self.options.wrap:
            bands = torch.cat([bands[:, -padding:], bands, bands[:, :padding]], 1)
        groups = bands.unfold(1, self.options.group, 1).transpose(2, 3).flatten(2)  # GSE: (B, N, group P)
        tokens = self.dropout(base.prepend_class_token(self.class_token, self.embed(groups)) + self.position)
        outputs = [tokens]
        for depth, block in enumerate(self.blocks, 1):
            outputs.append(tokens := block(tokens, token_count if depth == len(self.blocks) else None))
            if str(depth) in self.fusions:
                tokens = self.fusions[str(depth)](tokens, outputs[depth - 2][:, : tokens.shape[1]])
        return tokens


class MaskedBandModel(nn.Module):
    """Masks bands before they are grouped, so that no adjacent token leaks them, and regresses their values."""

    def __init__(self, encoder: SpectralFormer) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, nn.Linear(encoder.options.width, 1)

    def forward(self, features: Tensor, noise: Tensor) -> Tensor:
        """Return the mean squared error on the centre pixel's masked bands. `noise` (B, C) selects them."""
        band_count, centre = features.shape[1], features.shape[2] // 2
        mask = noise.argsort(1) < max(round(self.encoder.options.masked_share * band_count), 1)
        tokens = self.encoder.encode_tokens(features.masked_fill(mask[..., None, None], 0))
        errors = (self.decoder(tokens[:, -band_count:])[..., 0].float() - features[..., centre, centre]) ** 2
        return (errors * mask).sum() / mask.sum()
