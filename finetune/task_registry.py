"""The fine-tuning tasks by name.

Classes are given as import paths, so that loading a saved model imports no training or raster library.
"""

import pkgutil
from dataclasses import replace
from typing import Any

from bimim.models.config import InputSpec
from finetune.models.task_models import HeadConfig, Specialist, TaskModel

_MODELS = "finetune.models.task_models"
# The `FinetuneTask` and the `TaskModel` of each name. Without --task, the first task that suits the labels is used.
TASKS = {
    "change": ("finetune.tasks.change:ChangeDetection", "finetune.models.change:ChangeDetector"),
    "pixel_series": ("finetune.tasks.series:PixelSeriesTask", "finetune.models.series:PixelSeriesClassifier"),
    "chip_series": ("finetune.tasks.series:ChipSeriesTask", "finetune.models.series:ChipSeriesClassifier"),
    "classify": ("finetune.tasks.classification:Classification", f"{_MODELS}:Classifier"),
    "multilabel": ("finetune.tasks.classification:MultilabelClassification", f"{_MODELS}:Classifier"),
    "segment": ("finetune.tasks.segmentation:Segmentation", f"{_MODELS}:Segmenter"),
    "regress": ("finetune.tasks.regression:Regression", f"{_MODELS}:Segmenter"),
    "pixel": ("finetune.tasks.pixel_classification:PixelClassification", f"{_MODELS}:PixelClassifier"),
}


def get_model_class(task_name: str) -> type[TaskModel]:
    return pkgutil.resolve_name(TASKS[task_name][1])


def restore_model(encoder: dict[str, Any], head: dict[str, Any]) -> TaskModel:
    """Build an encoder with a head from the settings in its config.json."""
    from bimim.models.encoders import restore_encoder  # `evaluate` imports timm while it reads chips

    return get_model_class(head["task"])(restore_encoder(encoder), HeadConfig(**head))


def restore_specialist(encoder: dict[str, Any], head: dict[str, Any]) -> TaskModel:
    """Build a task-specific network from the settings in its config.json."""
    from finetune.models.networks.base import NetworkConfig

    config = replace(NetworkConfig(**encoder), input=InputSpec(**encoder["input"]))
    if (model_class := get_model_class(head["task"])).restore_network:
        return model_class(model_class.restore_network(config), HeadConfig(**head))
    from finetune.models.networks.registry import NETWORKS  # imports timm, which takes 0.25 GB

    return Specialist(NETWORKS[config.name](config), HeadConfig(**head), model_class.input_mode)
