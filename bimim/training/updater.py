"""One optimizer update of a task. The same code runs eagerly, compiled, or as a replayed CUDA graph."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from bimim.models.native import NativeEncoder
from bimim.runtime.collectives import GradientReducer
from bimim.runtime.compilation import CompiledRegions
from bimim.runtime.cpu_tuning import enable_mkl_dynamic_threads, use_fast_cpu_kernels
from bimim.runtime.cuda_graphs import GraphedFunction, get_signature
from bimim.runtime.precision import create_autocast, uses_bfloat16
from bimim.training.optimizer import Optimizer
from bimim.training.options import TrainingOptions
from bimim.training.task import StepContext, Task, derive_seed, split_batch


class Updater:
    """Moves `task` to `device`, and owns its optimizer, compiled regions and captured graph."""

    def __init__(
        self, task: Task, options: TrainingOptions, device: torch.device, rank: int = 0, rank_count: int = 1
    ) -> None:
        self.task, self.options, self.device, self.rank = task, options, device, rank
        # The batch norm statistics of a native encoder are frozen.
        if device.type == "cuda" and rank_count > 1 and not isinstance(task.model.encoder, NativeEncoder):
            nn.SyncBatchNorm.convert_sync_batchnorm(task.model)
        task.move_to_device(device)
        task.model.encoder.set_grad_checkpointing(options.gradient_checkpointing)
        self.optimizer = Optimizer(task.model, options.optimizer, uses_bfloat16(options.precision, device))
        self.micro_batches = split_batch(options.batch_size, rank, rank_count, options.accumulate)
        self.counts: Counter[str] = Counter()  # what the task counted, until the next checkpoint
        self._reducer = GradientReducer(self.optimizer.parameters.values())
        regions = task.list_regions() + self.optimizer.list_regions() if options.compile else None
        self._regions = CompiledRegions(regions) if regions else None
        # Recomputation reads the generator's state, and SyncBatchNorm calls collectives: neither can be captured.
        self.uses_graph = (
            options.cuda_graph
            and device.type == "cuda"
            and self.optimizer.is_capturable
            and getattr(task.model.encoder, "is_capturable", True)
            and not options.gradient_checkpointing
            and not any(isinstance(module, nn.SyncBatchNorm) for module in task.model.modules())
        )
        self._first_signature: tuple[Any, ...] | None = None
        self._has_fixed_shapes = True
        self._update: Callable[[list[Any]], Tensor] | None = None

    def run_update(self, step_index: int, batches: list[Any], learning_rate: float) -> Tensor:
        """Train on one batch for each micro-batch. Return this rank's term of the loss, and the gradient norm."""
        options, task = self.options, self.task
        # Dropout uses the global generator. Seeded in every step, it has no state to save. torch.manual_seed would
        # also queue a call, with its traceback, for every device type that is not in use.
        seed_generator = torch.cuda.manual_seed if self.device.type == "cuda" else torch.default_generator.manual_seed
        seed_generator(derive_seed(options.seed, step_index, self.rank + 1))
        enable_mkl_dynamic_threads()
        self.optimizer.set_learning_rate(learning_rate)
        inputs = []
        for sample_range, batch in zip(self.micro_batches, batches, strict=True):
            step = StepContext(options.seed, step_index, sample_range, options.batch_size, self.device)
            inputs.append(task.prepare_batch(batch, step))
            self.counts.update(step.counts)
        if self._has_fixed_shapes:
            signature = get_signature(inputs)
            self._first_signature = self._first_signature or signature
            if signature != self._first_signature:
                self._has_fixed_shapes = False
                self.release_graph()
        if not self._has_fixed_shapes:
            inputs = [task.augment_batch(prepared) for prepared in inputs]
        if self._update is None:
            self._update = GraphedFunction(self._compute_update) if self.uses_graph else self._compute_update
        return self._update(inputs)

    def release_graph(self) -> None:
        """Free the memory of the captured step."""
        self._update = None

    def _compute_update(self, inputs: list[Any]) -> Tensor:
        task, losses = self.task, []
        with self._regions.activate_regions() if self._regions else nullcontext():
            if self._has_fixed_shapes:
                inputs = [task.augment_batch(prepared) for prepared in inputs]
            if len(inputs) > 1:
                with torch.no_grad(), self._use_training_kernels():
                    task.precompute_batch_context(inputs, self.micro_batches)
            for sample_range, micro_batch in zip(self.micro_batches, inputs, strict=True):
                with self._use_training_kernels():
                    loss = task.compute_loss(micro_batch, sample_range) * (len(sample_range) / self.options.batch_size)
                with self._reducer.reduce_gradients() if sample_range is self.micro_batches[-1] else nullcontext():
                    loss.backward()
                losses.append(loss.detach())
            return torch.stack([torch.stack(losses).sum(), self.optimizer.step()])

    @contextmanager
    def _use_training_kernels(self) -> Iterator[None]:
        is_eager = not (self._regions or self.options.gradient_checkpointing)
        with create_autocast(self.options.precision, self.device), use_fast_cpu_kernels(self.device, is_eager):
            yield
