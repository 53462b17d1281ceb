"""A short training command for every task, network and path through the step, and access to its first update."""

import numpy as np
import pytest
import timm
from safetensors.torch import save_file
from scipy.io import savemat

from bimim.cli import dispatch_command
from bimim.training.updater import Updater
from helpers.dated_imagery import write_change_dataset, write_chip_series, write_point_table
from helpers.imagery import (
    WEST,
    make_class_cube,
    make_radar_image,
    make_stripe_labels,
    write_class_directories,
    write_raster,
    write_segmentation_dataset,
)

PRETRAIN = "pretrain --data {shards} --image-size 32"
TEACHER = "--public.teacher timm:test_vit --public.teacher-weights {data}/teacher.safetensors --public.teacher-size 64"
CHIPS = "finetune --init random --image-size 32 --data {data}/"
CUBE = "finetune --data {data}/cube.mat --labels {data}/truth.mat --shots 8"
FUSION = "finetune --data {data}/masks --extra {data}/radar --label-step 4 --shots 8 --task pixel --window 11"
JOBS = {
    "pretrain": PRETRAIN,
    "pretrain-accumulated": PRETRAIN + " --accumulate 2 --mask.kind alternating --drop-path 0.1",
    "pretrain-described": PRETRAIN + " --config vit_base_described --model.name vit_nano --mask.skip-empty 0.5",
    "pretrain-distilled": PRETRAIN + " " + TEACHER + " --mask.drop-bands 0.5",
    "pretrain-swin": PRETRAIN + " --config swin_nano --image-size 64",
    "pretrain-native": PRETRAIN + " --init timm:test_vit --model.timm.weights {data}/teacher.safetensors",
    "pretrain-pixel-series": "pretrain --data {data}/series-shards --time-series",
    "pretrain-chip-series": "pretrain --data {data}/series-shards --config chip_series --image-size 16",
    "classify": CHIPS + "classes --augment.mixup 0.8 --augment.cutmix 1 --augment.noise 0.1 --augment.gain 0.1",
    "multilabel": CHIPS + "classes --task multilabel --optimizer.name sgd --accumulate 2 --augment.mixup 0.8",
    "segment": CHIPS + "masks --loss.dice 0.5 --loss.focal-gamma 2",
    "segment-swin": CHIPS + "masks --extra {data}/radar --model.name swin_nano --augment.drop-bands 0.1",
    "segment-native": CHIPS + "masks --init timm:test_resnet --model.timm.weights {data}/resnet.safetensors",
    "regress": CHIPS + "masks --task regress",
    "change": CHIPS + "pairs/before --after {data}/pairs/after --labels {data}/pairs/labels",
    "chip-series": CHIPS + "series --time-series --image-size 16",
    "pixel-series": "finetune --data {data}/points.csv",
    "self-training": "finetune --data {data}/unlabelled.csv",
    "wavelet": CHIPS + "masks --extra {data}/radar --config wavelet --wavelet.width 4 --image-size 32",
    "pixel": CUBE + " --window 5",
    "pixel-encoder": CUBE + " --config bimim_pixel --init random --window 9",
    "spectralformer": CUBE + " --network spectralformer --window 3",
    "masked-bands": CUBE + " --network spectralformer --window 1 --spectralformer.masked-steps 4",
    "camft": CUBE + " --config camft --window 11 --camft.width 16",
    "wpanet": FUSION + " --network wpanet --wpanet.width 16 --window 10",
    "fusatnet": FUSION + " --network fusatnet --fusatnet.width 4",
    "asyffnet": FUSION + " --network asyffnet --asyffnet.width 4",
    "dfinet": FUSION + " --network dfinet --dfinet.width 4",
    "fusion_hct": FUSION + " --network fusion_hct",
}


def write_job_data(directory):
    write_class_directories(directory / "classes")
    write_segmentation_dataset(directory / "masks")
    write_change_dataset(directory / "pairs")
    write_chip_series(directory / "series")
    dispatch_command(["shard", f"{directory}/series", "--time-series", "--out", f"{directory}/series-shards"])
    write_point_table(directory / "points.csv")
    write_point_table(directory / "unlabelled.csv", labelled_count=20)
    for index in range(10):
        write_raster(
            directory / f"radar/{index}.tif",
            make_radar_image(make_stripe_labels(index)),
            ["VV", "VH"],
            west=WEST + 1000 * index,
        )
    labels = make_stripe_labels(0, 40, 54)
    savemat(directory / "cube.mat", {"cube": make_class_cube(labels)})
    savemat(directory / "truth.mat", {"truth": labels.astype(np.uint8)})
    save_file(timm.create_model("test_vit").state_dict(), directory / "teacher.safetensors")
    save_file(timm.create_model("test_resnet").state_dict(), directory / "resnet.safetensors")
    return directory


class FirstUpdateReached(BaseException):
    pass


def intercept_first_update(arguments, inspect_updater):
    """Run the command up to its first update, call `inspect_updater(updater)` there, and end it."""

    def intercept_update(updater, *_):
        patch.undo()
        inspect_updater(updater)
        raise FirstUpdateReached

    with pytest.MonkeyPatch.context() as patch, pytest.raises(FirstUpdateReached):
        patch.setattr(Updater, "run_update", intercept_update)
        dispatch_command([*map(str, arguments)])


def read_micro_batches(updater, step):
    return [updater.task.read_batch(step, sample_range) for sample_range in updater.micro_batches]
