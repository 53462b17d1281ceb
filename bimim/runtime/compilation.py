"""Regional compilation: each part of a step is one graph, and identical blocks share their kernels."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from timm.layers import DropPath
from torch import Tensor, nn

from bimim.utils.files import write_atomically

log = logging.getLogger(__name__)
Region = tuple[Any, str]  # an object, and the name of one of its methods
_RECOMPILE_LIMIT = 256  # variants of one function in a process; a Swin alone has nine of its block


class CompiledRegions:
    """Compiles `regions` with `fullgraph=True`, for use within `activate_regions`. Evaluation stays eager."""

    def __init__(self, regions: Sequence[Region]) -> None:
        for owner, _ in regions:
            if isinstance(owner, nn.Module):
                _replace_drop_path(owner)
        self._compiled = [
            (owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False)) for owner, name in regions
        ]

    @contextmanager
    def activate_regions(self) -> Iterator[None]:
        for owner, name, function in self._compiled:
            setattr(owner, name, function)
        try:
            with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
                yield
        finally:
            for owner, name, _ in self._compiled:
                delattr(owner, name)


class _TensorDropPath(nn.Module):
    """Stochastic depth with its rate in a tensor. As a float, each block's rate would be compiled separately."""

    keep_probability: Tensor

    def __init__(self, rate: float, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("keep_probability", torch.tensor(1 - rate, device=device), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        is_kept = torch.rand(len(values), *[1] * (values.ndim - 1), device=values.device) < self.keep_probability
        return values * (is_kept / self.keep_probability.clamp(min=1e-6)).to(values.dtype)


def _replace_drop_path(block: nn.Module) -> None:
    for name, child in block.named_children():
        if isinstance(child, DropPath):
            setattr(block, name, _TensorDropPath(child.drop_prob, next(block.parameters()).device))


class KernelCache:
    """Stores a run's compiled kernels for the machine that resumes it. torch's own cache is local to a machine.

    The file holds executable code, so it is stored in the user's cache directory and never in the run directory.
    """

    def __init__(self, run_directory: Path) -> None:
        key = xxhash.xxh3_64_hexdigest(os.fsencode(run_directory.resolve()))
        self.path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bimim", "kernels", key).expanduser()

    def load_kernels(self) -> None:
        if self.path.is_file():
            torch.compiler.load_cache_artifacts(self.path.read_bytes())

    def save_kernels(self) -> None:
        if artifacts := torch.compiler.save_cache_artifacts():
            try:
                with write_atomically(self.path) as temporary_path:
                    temporary_path.write_bytes(artifacts[0])
            except OSError as error:
                log.warning(f"Cannot write {self.path}, so a resumed run compiles again: {error}")

    def remove_kernels(self) -> None:
        if self.path.is_file():
            self.path.unlink()
