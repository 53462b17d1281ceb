"""Fusion-HCT (Zhao et al., IEEE TGRS 2023): convolutions, four tokens for each source, and cross-attention."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bimim.errors import require
from finetune.models.networks import base
from finetune.models.networks.base import Network, NetworkConfig

_WIDTH, _HEAD_COUNT, _TOKEN_COUNT = 64, 8, 4


@dataclass(kw_only=True)
class FusionHctOptions:
    """Fusion-HCT."""

    dropout: float = 0.1

    def __post_init__(self) -> None:
        base.require_dropout_rates(self, "dropout", prefix="fusion_hct.")


class Attention(nn.Module):
    """The first `query_count` tokens attend to all. Logits are scaled by the model's width, not by a head's."""

    def __init__(self, inner_width: int, bias: bool, dropout: float, attention_dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(_WIDTH, inner_width, bias) for _ in range(3))
        self.merge = nn.Sequential(nn.Linear(inner_width, _WIDTH), nn.Dropout(dropout))
        self.attention_dropout = attention_dropout

    def forward(self, tokens: Tensor, query_count: int | None = None) -> Tensor:
        inputs = self.query(tokens[:, :query_count]), self.key(tokens), self.value(tokens)
        dropout = self.attention_dropout * self.training
        return self.merge(base.compute_attention(_HEAD_COUNT, *inputs, dropout_p=dropout, scale=_WIDTH**-0.5))


class Transformer(nn.Module):
    """The block of one source, and the attention of its class token to the other source."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(_WIDTH), Attention(_WIDTH, True, dropout, 0))
        self.mlp = nn.Sequential(nn.LayerNorm(_WIDTH), base.build_mlp(_WIDTH, 8, dropout))
        self.norm, self.cross = nn.LayerNorm(_WIDTH), Attention(_HEAD_COUNT * _WIDTH, False, dropout, dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)

    def apply_cross_attention(self, tokens: Tensor, other_tokens: Tensor) -> Tensor:
        return (tokens[:, :1] + self.cross(torch.cat([self.norm(tokens[:, :1]), other_tokens[:, 1:]], 1), 1))[:, 0]


class FusionHct(Network):
    Options = FusionHctOptions
    NEEDS_TWO_SOURCES = True
    MIN_WINDOW_SIZE = 5

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        first_width, second_width = self.source_widths
        require(first_width >= 3, "fusion_hct convolves the spectrum, so the first source needs three bands or more.")
        self.cube = nn.Sequential(nn.Conv3d(1, 8, 3), nn.BatchNorm3d(8), nn.ReLU(inplace=True), nn.Flatten(1, 2))
        self.first = base.build_conv_block(8 * (first_width - 2), _WIDTH, padded=False)
        self.second = base.build_conv_block(second_width, _WIDTH, padded=False)
        self.token_keys = nn.Parameter(nn.init.xavier_normal_(torch.empty(_WIDTH, _TOKEN_COUNT)))
        self.token_values = nn.Parameter(nn.init.xavier_normal_(torch.empty(_WIDTH, _WIDTH)))
        self.class_token = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.position = nn.Parameter(0.02 * torch.randn(1 + _TOKEN_COUNT, _WIDTH))
        self.dropout = nn.Dropout(self.options.dropout)
        self.of_first, self.of_second = Transformer(self.options.dropout), Transformer(self.options.dropout)
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, config.outputs))

    def forward(self, features: Tensor) -> Tensor:
        first, second = features.split(self.source_widths, 1)
        first = self.of_first(self._compute_tokens(self.first(self.cube(first[:, None]))))
        second = self.of_second(self._compute_tokens(self.second(second)))
        logits = self.head(self.of_first.apply_cross_attention(first, second))
        return logits + self.head(self.of_second.apply_cross_attention(second, first))

    def _compute_tokens(self, features: Tensor) -> Tensor:
        pixels = features.flatten(2).mT
        tokens = (pixels @ self.token_keys).mT.softmax(-1) @ pixels @ self.token_values
        return self.dropout(base.prepend_class_token(self.class_token, tokens) + self.position)
