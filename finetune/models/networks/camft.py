"""CAMFT: two transformers on a small and a large window around a pixel, whose class tokens cross-attend.

Shapes: B pixels, H heads, N tokens, D features.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import DropPath
from torch import Tensor, nn

from bimim.errors import require, require_positive
from finetune.models.networks import base
from finetune.models.networks.base import Network, NetworkConfig

_MIN_ROW_SUM = 1e-3


@dataclass(kw_only=True)
class CamftOptions:
    """CAMFT. The large window is --window."""

    small_window: int = 7
    cell: int = 3
    """The size in pixels of the square that forms one token of the large window."""
    width: int = 128
    heads: int = 8
    mlp_ratio: int = 2
    depth: int = 2
    """The number of re-attention encoders in each branch's RCD."""
    dropout: float = 0.1
    drop_path: float = 0.0
    re_attention: Literal["rows", "batch_norm", "none"] = "rows"
    """After mixing the heads, normalise by each row's sum or by batch norm. `none` is standard attention."""
    extra_skip: bool = True
    """Each encoder also adds the attention output of the previous one."""
    branches: Literal["both", "small", "large"] = "both"
    """The branches to build. A single branch has no DBCA."""
    read: Literal["both", "small", "large"] = "both"
    """The branches whose logits are averaged."""
    dbca: Literal["cross", "own", "none"] = "cross"
    """The patch tokens that a class token attends to: the other branch's, the same branch's, or none."""
    convolution: int = 1
    """The kernel size of DBCA's convolution: 1, 3, or 0 for none."""
    pool: int = 2
    """The kernel size of DBCA's pooling, or 1 for none."""
    pooling: Literal["average", "max"] = "average"
    class_token: bool = True
    """If false, the mean patch token replaces the class token."""

    def __post_init__(self) -> None:
        require_positive(self, "small_window", "cell", "width", "heads", "mlp_ratio", "depth", "pool", prefix="camft.")
        base.require_dropout_rates(self, "dropout", "drop_path", prefix="camft.")
        require(self.small_window % 2 and self.cell % 2, "--camft.small-window and --camft.cell must be odd.")
        require(self.width % self.heads == 0, f"{self.heads} heads do not divide the width {self.width}.")
        require(self.convolution in (0, 1, 3), f"--camft.convolution must be 0, 1 or 3, not {self.convolution}.")
        require("both" in (self.read, self.branches), f"With --camft.branches {self.branches}, omit --camft.read.")


class ReAttention(nn.Module):
    def __init__(self, options: CamftOptions) -> None:
        super().__init__()
        width, self.head_count, self.kind = options.width, options.heads, options.re_attention
        self.qkv, self.merge = nn.Linear(width, 3 * width, False), nn.Linear(width, width)
        self.mixing = nn.Parameter(torch.eye(options.heads)) if self.kind != "none" else None
        self.norm = nn.BatchNorm2d(options.heads) if self.kind == "batch_norm" else nn.Identity()
        self.dropout = base.Dropout(options.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = rearrange(self.qkv(tokens), "b n (three h d) -> three b h n d", three=3, h=self.head_count)
        weights = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1)
        if self.mixing is not None:
            mixing: Tensor = self.mixing
            if self.kind == "rows":  # the rows of a softmax sum to 1, so the mixed rows sum to `mixing`'s column sums
                sums = mixing.sum(0)
                mixing = mixing / sums.abs().clamp(min=_MIN_ROW_SUM).copysign(sums)
            weights = self.norm(torch.bmm(mixing.T.expand(len(tokens), -1, -1), weights.flatten(2)).view_as(weights))
        return self.merge((self.dropout(weights) @ value).transpose(1, 2).flatten(2))


class Branch(nn.Module):
    """The embedding and RCD. Returns the class token (B, 1, D) and the patch tokens (B, N, D)."""

    def __init__(self, feature_count: int, window_size: int, cell_size: int, options: CamftOptions) -> None:
        super().__init__()
        width, self.options, self.cell_size = options.width, options, cell_size
        self.grid_size = -(-window_size // cell_size) | 1  # odd, so that the labelled pixel is the centre of a cell
        self.embed = nn.Linear(feature_count * cell_size**2, width)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width)) if options.class_token else None
        self.position = nn.Parameter(0.02 * torch.randn(self.grid_size**2 + options.class_token, width))
        self.attentions, self.mlps, drop_path = nn.ModuleList(), nn.ModuleList(), DropPath(options.drop_path)
        for _ in range(options.depth):
            self.attentions.append(nn.Sequential(nn.LayerNorm(width), ReAttention(options), drop_path))
            mlp = base.build_mlp(width, options.mlp_ratio * width, options.dropout)
            self.mlps.append(nn.Sequential(nn.LayerNorm(width), mlp, drop_path))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        pixels = F.pad(features, [(self.grid_size * self.cell_size - features.shape[-1]) // 2] * 4)  # crops if negative
        cells = rearrange(pixels, "b f (h p) (w q) -> b (h w) (p q f)", p=self.cell_size, q=self.cell_size)
        tokens, previous = base.prepend_class_token(self.class_token, self.embed(cells)) + self.position, None
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            attended = attention(tokens)
            tokens = tokens + attended if previous is None else tokens + attended + previous
            tokens, previous = tokens + mlp(tokens), attended if self.options.extra_skip else None
        return (tokens.mean(1, keepdim=True), tokens) if self.class_token is None else (tokens[:, :1], tokens[:, 1:])


class CrossAttention(nn.Module):
    """One direction of DBCA: a class token attends to convolved and pooled patch tokens."""

    def __init__(self, options: CamftOptions) -> None:
        super().__init__()
        width, kernel_size, self.options = options.width, options.convolution, options
        pool_class = nn.AvgPool2d if options.pooling == "average" else nn.MaxPool2d
        convolution = [nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2), nn.GELU()] if kernel_size else []
        self.condense = nn.Sequential(*convolution, pool_class(options.pool, ceil_mode=True))
        self.project, self.merge, self.reproject = (nn.Linear(width, width) for _ in range(3))
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width, False), nn.Linear(width, 2 * width, False)

    def forward(self, class_token: Tensor, patches: Tensor, grid_size: int) -> Tensor:
        projected = self.project(class_token)
        pooled = self.condense(patches.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 2)).flatten(2).mT
        tokens, dropout = self.norm(torch.cat([projected, pooled], 1)), self.options.dropout * self.training
        query, (key, value) = self.query(tokens[:, :1]), self.key_value(tokens).chunk(2, -1)
        attended = base.compute_attention(self.options.heads, query, key, value, dropout_p=dropout)
        return self.reproject(projected + self.merge(attended))


class Camft(Network):
    Options = CamftOptions

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        options, width, self.core = self.options, self.options.width, self.options.small_window
        require(config.window % 2 and config.window >= self.core, f"--window must be odd, and {self.core} or more.")
        sizes = {"small": (options.small_window, 1), "large": (config.window, options.cell)}
        output_names = [name for name in sizes if {options.branches, options.read} <= {"both", name}]
        dbca = options.dbca if options.branches == "both" else "none"
        self.attended_branch = dict(zip(sizes, reversed(sizes) if dbca == "cross" else sizes, strict=True))
        names = sizes if dbca == "cross" else output_names
        self.branches = nn.ModuleDict({name: Branch(sum(self.source_widths), *sizes[name], options) for name in names})
        self.dbca = nn.ModuleDict({name: CrossAttention(options) for name in output_names if dbca != "none"})
        heads = {name: nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.outputs)) for name in output_names}
        self.heads = nn.ModuleDict(heads)

    def forward(self, features: Tensor) -> Tensor:
        encoded, logits = {name: branch(features) for name, branch in self.branches.items()}, []
        for name, head in self.heads.items():
            token, attended_name = encoded[name][0], self.attended_branch[name]
            if name in self.dbca:
                token = self.dbca[name](token, encoded[attended_name][1], self.branches[attended_name].grid_size)
            logits.append(head(token[:, 0]))
        return torch.stack(logits).mean(0)
