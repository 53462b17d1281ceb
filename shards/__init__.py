"""From imagery to batches: the readers, the shard builder and the resumable loader."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shards.reading.image import Image, read_image

__all__ = ["Image", "read_image"]


def __getattr__(name: str) -> Any:
    # Training from shards must work on a machine without GDAL, so the reader is imported on first use.
    if name not in __all__:
        raise AttributeError(f"module 'shards' has no attribute {name!r}")
    return getattr(import_module("shards.reading.image"), name)
