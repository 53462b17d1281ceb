"""Faster imports of the large libraries."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_INITIAL_FREEZE_COUNT = gc.get_freeze_count()  # not 0 on every Python version


@contextmanager
def pause_garbage_collection(module_name: str, freeze: bool = True) -> Iterator[None]:
    """For importing `module_name`. torch and timm create a million permanent objects, and scanning them takes 1 s.

    `freeze` excludes all live objects from later collections. That is global state, so only commands may set it.
    """
    is_first_import, was_enabled = module_name not in sys.modules, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze and is_first_import:
            gc.freeze()
        if was_enabled:
            gc.enable()


def preload_model_libraries() -> None:
    """Import what models and reports need. It takes seconds on one core, so call it while other processes work."""
    for name in ("timm", "matplotlib.figure"):
        with pause_garbage_collection(name, freeze=gc.get_freeze_count() > _INITIAL_FREEZE_COUNT):  # in a command
            import_module(name)
