"""Runs a model over many chips, which threads or worker processes read."""

from contextlib import nullcontext
from itertools import chain
from threading import Lock

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor

from bimim.runtime.inference import InferenceRuntime, TensorFunction
from bimim.runtime.precision import count_rank_cores
from bimim.utils.iteration import create_progress_bar, prefetch_map
from finetune.inference.inputs import ChipMetadata, Inputs, log_cloud_fraction
from shards.transforms import resize_images

_CHIPS_PER_JOB, _JOB_COUNT_THRESHOLD, _CORE_COUNT_THRESHOLD, _SMALL_FILE_BYTES = 32, 40, 2, 2**18


def predict_chips(
    inputs: Inputs,
    function: TensorFunction,
    image_size: int,
    chip_size: int,
    accelerator: Accelerator,
    runtime: InferenceRuntime,
) -> list[tuple[ChipMetadata, np.ndarray]]:
    """Return each chip's metadata and `function` of it at `image_size`, in the order of the sources, on every rank.

    `chip_size` is the expected size of the chips. Chips of that size are resized on the device.
    """

    def fit_images(images: Tensor) -> Tensor:
        return images if images.shape[2:] == (image_size, image_size) else resize_images(images, image_size)

    run_function, sources = runtime.wrap_function(lambda images: function(fit_images(images))), inputs.sources
    batch_size = runtime.choose_batch_size(run_function, (len(inputs.channels), chip_size, chip_size), _CHIPS_PER_JOB)
    # The ranks may have different batch sizes, so the chips are divided first.
    indices = range(len(sources))[accelerator.process_index :: accelerator.num_processes]
    batches, reader = _split_range(indices, batch_size), inputs.copy_for_worker()
    # Threads alone can feed the model on a few cores, and finish a few jobs before processes would have started.
    has_many_cores = runtime.is_cuda or count_rank_cores() > _CORE_COUNT_THRESHOLD
    has_many_files = len(indices) > _JOB_COUNT_THRESHOLD * _CHIPS_PER_JOB and sources[0].raster is None
    process_count = count_rank_cores() if has_many_cores and has_many_files else 0
    # Not loky's shared executor: joblib takes that for its own, and fails if another caller has created it.
    pool = ProcessPoolExecutor(process_count, env={"OMP_NUM_THREADS": "1"}) if process_count else None
    # Small files are read mostly in Python, where two threads at once are slower than one after the other.
    are_small = all(len(source.files) == 1 and 0 < source.size < _SMALL_FILE_BYTES for source in sources)
    read_lock = Lock() if are_small and not pool else nullcontext()

    def predict_batch(batch: range) -> list[tuple[int, ChipMetadata, np.ndarray]]:
        jobs = [[sources[index] for index in job] for job in _split_range(batch, _CHIPS_PER_JOB)]
        with read_lock:
            job_results = (pool.map if pool else map)(reader.read_chips, jobs, [chip_size] * len(jobs))
            metadata, arrays = zip(*chain.from_iterable(job_results), strict=True)
        chips = [torch.from_numpy(values)[None] for values in arrays]
        if any(chip.shape[2:] != (chip_size, chip_size) for chip in chips):
            chips = [*map(fit_images, chips)]
        images = torch.cat(chips, out=runtime.allocate_host_tensor(len(chips), *chips[0].shape[1:]))
        return [*zip(batch, metadata, run_function(images).cpu().numpy(), strict=True)]

    jobs_per_batch, results = -(-batch_size // _CHIPS_PER_JOB), []
    bar_options = {"total": len(batches), "unit": "batch", "disable": not accelerator.is_main_process, "delay": 1}
    with pool or nullcontext(), runtime.distribute_threads() as thread_count:
        predicted = prefetch_map(predict_batch, batches, max(thread_count, process_count // jobs_per_batch))
        bar = create_progress_bar("Chips", iterable=predicted, **bar_options)
        for index, chip, outputs in chain.from_iterable(bar):
            if chip.error:
                inputs.skip_unreadable(chip.error)
            results.append((index, chip, outputs))
    chips = [(chip, outputs) for _, chip, outputs in sorted(gather_object(results))]
    log_cloud_fraction("the chips' area", sum(chip.cloud_fraction for chip, _ in chips) / len(chips))
    return chips


def _split_range(indices: range, size: int) -> list[range]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]
