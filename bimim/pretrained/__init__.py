"""Pretrained encoders: resolving references, importing from timm, band transfer and the bundled checkpoint."""
