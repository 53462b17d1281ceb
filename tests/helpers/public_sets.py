"""Small sets in public layouts, whose pixels identify their sample and date."""

import os

import numpy as np

from benchmarks.public_layouts import encode_ssl4eo_store, encode_with, write_tar
from bimim.bands import PRESETS
from helpers.imagery import make_textured_image
from shards.loader import ShardLoader, StreamOptions

L2A = PRESETS["s2-l2a"]


def make_dates(sample_index, bands=L2A):
    """Return (4, C, 24, 24). The first pixel is the band's value plus 4 x `sample_index` plus the date."""
    dates = np.stack([make_textured_image(4 * sample_index + date, bands, 24) for date in range(4)]).astype(np.int16)
    dates[:, [band == "B10" for band in bands]] = 10
    return dates


def make_radar(sample_index):
    return (make_dates(sample_index, ["B01", "B02"]) / 16 - np.reshape([28, 52], (2, 1, 1))).astype(np.float16)


def write_ssl4eo(directory, count, first_index=0, radar_indices=None):
    """Write S2L2A/ and S1GRD/ with four samples in each tar."""
    indices = range(first_index, first_index + count)
    for modality, make_values, bands, sample_indices in (
        ("S2L2A", make_dates, L2A, indices),
        ("S1GRD", make_radar, ["vv", "vh"], radar_indices or indices),
    ):
        for start in range(0, len(sample_indices), 4):
            members = [
                (f"ssl4eos12_train_seasonal_data_{index:07d}.zarr.zip", encode_ssl4eo_store(make_values(index), bands))
                for index in sample_indices[start : start + 4]
            ]
            write_tar(directory / f"{modality}/ssl4eos12_shard_{start // 4 + 1:06d}.tar", members)
    return directory


def write_npy_tars(directory, tar_count=3):
    for number in range(tar_count):
        indices = range(4 * number, 4 * number + 4)
        write_tar(directory / f"{number}.tar", [(f"{i}.npy", encode_with(np.save, make_dates(i)[0])) for i in indices])
    return directory


def read_epoch(index, epoch=0, **stream_options):
    """Return the calibrated chips (N, C, H, W) of one epoch, with all bands."""
    sample_count = len(ShardLoader([os.fspath(index)], "all", 1))
    loader = ShardLoader([os.fspath(index)], "all", sample_count, options=StreamOptions(**stream_options))
    try:
        return loader.read_batch(epoch, range(sample_count)).decode_chips().numpy()
    finally:
        loader.close()
