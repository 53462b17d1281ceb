"""Keeps a user's `finetune.py`, `pretrain.py` or `shards/` from shadowing BIMIM's packages of those names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path

from bimim.errors import UserError

PACKAGE_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("shards", "pretrain", "finetune")


@contextmanager
def prefer_own_packages(module_name: str) -> Iterator[None]:
    """Move the `sys.path` entries that shadow a BIMIM package to the end, for the duration of the block.

    Worker processes that start inside the block inherit this order.

    Args:
        module_name: The module that the block imports.

    Raises:
        UserError: The program has already imported its own module under the name of a package that is needed.
    """
    package = module_name.partition(".")[0]
    for name in {"shards", package} if package in _PACKAGES else ():
        module = sys.modules.get(name)
        if module and Path(getattr(module, "__file__", None) or "").resolve() != PACKAGE_ROOT / name / "__init__.py":
            raise UserError(f"This program imported {module!r}, which shadows BIMIM's package `{name}`. Rename it.")
    original_entries = [*sys.path]
    if not (shadowing_entries := _find_shadowing_entries()):
        yield
        return
    if "joblib" in sys.modules and sys.modules["multiprocessing"].active_children():
        # joblib would reuse its idle workers, which have the original order.
        sys.modules["joblib"].externals.loky.get_reusable_executor().shutdown()
    # An editable install may have no entry for the root.
    other_entries = [entry for entry in original_entries if entry not in shadowing_entries]
    sys.path[:] = entries = [*other_entries, str(PACKAGE_ROOT), *shadowing_entries]
    try:
        yield
    finally:
        sys.path[:] = [*original_entries, *(entry for entry in sys.path if entry not in entries)]


def _find_shadowing_entries() -> list[str]:
    """A directory without `__init__.py` shadows a package only if `PACKAGE_ROOT` is not on `sys.path`."""
    earlier_entries = [*takewhile(lambda entry: Path(entry).resolve() != PACKAGE_ROOT, sys.path)]
    has_root_entry = len(earlier_entries) < len(sys.path)

    def is_shadowing(entry: str) -> bool:
        specs = (PathFinder.find_spec(name, [entry]) for name in _PACKAGES)
        return any(spec and (spec.origin or not has_root_entry) for spec in specs)

    return [*filter(is_shadowing, earlier_entries)]
