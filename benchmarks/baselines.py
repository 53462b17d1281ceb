"""The peers' autoencoders, each built around an encoder that BIMIM can save, probe and fine-tune."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from bimim.models.config import EncoderConfig
from bimim.models.encoders import Encoder, build_encoder

MASK_RATIO = 0.75


def get_decoder_size(config: EncoderConfig) -> tuple[int, int, int]:
    """Return the decoder's width, depth and head count in MAE's proportions: 512, 8 and 16 for ViT-B."""
    width = config.width * 2 // 3
    return width, config.depths[0] * 2 // 3, width // 32


def _build_position_embedding(config: EncoderConfig, width: int) -> Tensor:
    """Return fixed sine-cosine positions (1, 1 + N, width), with zeros for the class token."""
    return F.pad(build_sincos2d_pos_embed([config.image_size // config.patch_size] * 2, width), (0, 0, 1, 0))[None]


class GroupedAutoencoder(nn.Module):
    """SatMAE's shape: a token for each band group and location. A quarter are encoded, and all are decoded.

    With `stacked`, all bands are one group, which is MAE's shape.
    """

    def __init__(self, config: EncoderConfig, normalised_targets: bool = False, stacked: bool = False) -> None:
        super().__init__()
        self.encoder = build_encoder(replace(config, embedding="stacked" if stacked else "grouped", class_token=True))
        self.groups = [[*range(len(config.input.bands))]] if stacked else self.encoder.patch_embed.groups
        self.normalised_targets = normalised_targets
        width, depth, heads = get_decoder_size(config)
        self.decoder_projection = nn.Linear(config.width, width)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width))
        self.group_code = nn.Parameter(0.5 * torch.randn(len(self.groups), 1, width))
        self.register_buffer("position", _build_position_embedding(config, width)[:, 1:])
        self.decoder = nn.Sequential(*(Block(width, heads, qkv_bias=True) for _ in range(depth)), nn.LayerNorm(width))
        self.heads = nn.ModuleList(nn.Linear(width, len(group) * config.patch_size**2) for group in self.groups)

    def forward(self, raw: Tensor) -> Tensor:
        encoder, patch_size = self.encoder, self.encoder.config.patch_size
        embedded, pixels = encoder._pos_embed(encoder.patch_embed(raw)), encoder.patch_embed.normalise(raw)
        batch_size, token_count = len(raw), embedded.shape[1] - 1
        shuffle_indices = torch.rand(batch_size, token_count, device=raw.device).argsort(1)
        restore_indices, visible_count = shuffle_indices.argsort(1), round(token_count * (1 - MASK_RATIO))
        visible_tokens = embedded.take_along_dim(F.pad(shuffle_indices[:, :visible_count] + 1, (1, 0))[..., None], 1)
        encoded = self.decoder_projection(encoder.norm(encoder.blocks(visible_tokens)))
        masked_count, positions = token_count - visible_count, (self.position + self.group_code).flatten(0, 1)
        mask_tokens = self.mask_token.expand(batch_size, masked_count, -1).to(encoded.dtype)
        shuffled = torch.cat([encoded[:, 1:], mask_tokens], 1)
        restored = shuffled.take_along_dim(restore_indices[..., None], 1) + positions
        decoded = self.decoder(torch.cat([encoded[:, :1], restored], 1))[:, 1:]
        errors = []
        for head, group, tokens in zip(self.heads, self.groups, decoded.chunk(len(self.groups), 1), strict=True):
            target = rearrange(pixels[:, group], "b c (h p) (w q) -> b (h w) (c p q)", p=patch_size, q=patch_size)
            target = F.layer_norm(target, target.shape[-1:]) if self.normalised_targets else target
            errors.append(F.mse_loss(head(tokens).float(), target, reduction="none").mean(-1))
        return (torch.cat(errors, 1) * (restore_indices >= visible_count)).sum() / (batch_size * masked_count)

    def export_encoder(self) -> Encoder:
        return self.encoder


class TransformersAutoencoder(nn.Module):
    """transformers' ViTMAE on stacked bands."""

    def __init__(self, config: EncoderConfig, normalised_targets: bool = False) -> None:
        from transformers import ViTMAEConfig, ViTMAEForPreTraining

        super().__init__()
        # This encoder normalises the input, and receives the trained weights in `export_encoder`.
        self.encoder = build_encoder(replace(config, embedding="stacked", class_token=True)).requires_grad_(False)
        width, depth, heads = get_decoder_size(config)
        self.mae = ViTMAEForPreTraining(
            ViTMAEConfig(
                hidden_size=config.width,
                num_hidden_layers=config.depths[0],
                num_attention_heads=config.heads,
                intermediate_size=4 * config.width,
                layer_norm_eps=1e-6,
                image_size=config.image_size,
                patch_size=config.patch_size,
                num_channels=len(config.input.bands),
                decoder_hidden_size=width,
                decoder_num_hidden_layers=depth,
                decoder_num_attention_heads=heads,
                decoder_intermediate_size=4 * width,
                mask_ratio=MASK_RATIO,
                norm_pix_loss=normalised_targets,
            )
        )
        # transformers 5 skips MAE's initialisation of these, and would leave the positions at zero.
        nn.init.xavier_uniform_(self.mae.vit.embeddings.patch_embeddings.projection.weight.flatten(1))
        self.mae.vit.embeddings.position_embeddings.data = _build_position_embedding(config, config.width)
        self.mae.decoder.decoder_pos_embed.data = _build_position_embedding(config, width)

    def forward(self, raw: Tensor) -> Tensor:
        return self.mae(self.encoder.patch_embed.normalise(raw)).loss

    def export_encoder(self) -> Encoder:
        vit, encoder = self.mae.vit, self.encoder
        patches = vit.embeddings.patch_embeddings.projection
        encoder.patch_embed.projection.load_state_dict(
            {"weight": F.pad(patches.weight.flatten(2), (0, 1)).flatten(1), "bias": patches.bias}
        )
        encoder.cls_token.data, encoder.pos_embed.data = vit.embeddings.cls_token, vit.embeddings.position_embeddings
        for block, layer in zip(encoder.blocks, vit.layers, strict=True):
            projections = [layer.attention.q_proj, layer.attention.k_proj, layer.attention.v_proj]
            block.attn.qkv.load_state_dict(
                {
                    name: torch.cat([getattr(projection, name) for projection in projections])
                    for name in ("weight", "bias")
                }
            )
            block.attn.proj, block.mlp.fc1, block.mlp.fc2 = layer.attention.o_proj, layer.mlp.fc1, layer.mlp.fc2
            block.norm1, block.norm2 = layer.layernorm_before, layer.layernorm_after
        encoder.norm = vit.layernorm
        return encoder
