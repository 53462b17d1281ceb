"""The sample at each index of each batch, as a pure function of the seed, the batch size and the step.

An epoch is the shards in a random order, each with its samples in a random order, and the epochs form one infinite
sequence. The range of that sequence that an epoch's steps consume is divided among interleave groups, each of which
fills `INTERLEAVE_GROUP_SIZE` consecutive indices of every batch. A rank therefore reads a few shards at a time, and
almost none that other ranks read, although the order does not depend on the number of ranks. The samples that do not
fill an epoch's last batch begin the next epoch's first, so none is dropped or repeated.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

INTERLEAVE_GROUP_SIZE = 32


class ShardSampler:
    def __init__(self, shard_sample_counts: Sequence[int], batch_size: int, seed: int) -> None:
        self.shard_sample_counts, self.batch_size, self.seed = np.array(shard_sample_counts), batch_size, seed
        self.sample_count = int(self.shard_sample_counts.sum())
        self._get_shard_order = lru_cache(maxsize=4)(self._shuffle_shards)
        self._get_sample_order = lru_cache(maxsize=1024)(self._shuffle_samples)

    def locate_samples(self, step: int, sample_range: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (shard index, sample indices in that shard) for `sample_range` of the batch of `step`, in order."""
        batch_size, first, stop = self.batch_size, sample_range.start, sample_range.stop
        epoch = ((step + 1) * batch_size - 1) // self.sample_count
        first_step, end_step = (index * self.sample_count // batch_size for index in (epoch, epoch + 1))
        for group_start in range(first - first % INTERLEAVE_GROUP_SIZE, stop, INTERLEAVE_GROUP_SIZE):
            group_size = min(INTERLEAVE_GROUP_SIZE, batch_size - group_start)
            start = first_step * batch_size + group_start * (end_step - first_step) + (step - first_step) * group_size
            yield from self._locate_range(
                start + max(first - group_start, 0), start + min(stop - group_start, group_size)
            )

    def _locate_range(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        while start < stop:
            epoch, position = divmod(start, self.sample_count)
            shard_order, shard_ends = self._get_shard_order(epoch)
            order_index = int(np.searchsorted(shard_ends, position, side="right"))
            shard_index = int(shard_order[order_index])
            offset = position - (shard_ends[order_index] - self.shard_sample_counts[shard_index])
            sample_indices = self._get_sample_order(epoch, shard_index)[offset : offset + stop - start]
            yield shard_index, sample_indices
            start += len(sample_indices)

    def _shuffle_shards(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shard_order = create_permutation(len(self.shard_sample_counts), self.seed, epoch, 0)
        return shard_order, np.cumsum(self.shard_sample_counts[shard_order])

    def _shuffle_samples(self, epoch: int, shard_index: int) -> np.ndarray:
        return create_permutation(self.shard_sample_counts[shard_index], self.seed, epoch, shard_index + 1)


def create_permutation(count: int, *seeds: int) -> np.ndarray:
    """Return a permutation that is stable across NumPy versions, which `Generator.permutation` is not."""
    return np.argsort(np.random.PCG64(seeds).random_raw(count), kind="stable")
