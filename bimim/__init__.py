"""Band-independent masked image modelling for multispectral imagery."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from bimim.errors import UserError

if TYPE_CHECKING:
    from bimim.api import (
        build_index,
        build_shards,
        compute_embeddings,
        estimate_area,
        evaluate_model,
        export_onnx,
        finetune_model,
        inspect_imagery,
        predict_map,
        pretrain_encoder,
        probe_encoder,
        read_image,
    )
    from bimim.api_labelling import search_similar, suggest_labels
    from bimim.models.encoders import create_model, list_models
    from bimim.models.serialization import save_pretrained
    from bimim.pretrained.loading import from_pretrained
    from bimim.results import ImageryResult, RunResult, ShardResult

__all__ = [
    "ImageryResult", "RunResult", "ShardResult", "UserError", "build_index", "build_shards", "compute_embeddings",
    "create_model", "estimate_area", "evaluate_model", "export_onnx", "finetune_model", "from_pretrained",
    "inspect_imagery", "list_models", "predict_map", "pretrain_encoder", "probe_encoder", "read_image",
    "save_pretrained", "search_similar", "suggest_labels",
]  # fmt: skip

# Names are imported on first use, since torch takes seconds. Those not listed here come from `bimim.api`.
_MODULE_BY_NAME = {
    "search_similar": "bimim.api_labelling",
    "suggest_labels": "bimim.api_labelling",
    "create_model": "bimim.models.encoders",
    "list_models": "bimim.models.encoders",
    "from_pretrained": "bimim.pretrained.loading",
    "save_pretrained": "bimim.models.serialization",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'bimim' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME.get(name, "bimim.api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_post_import_hook("bimim.pretrained.timm_registry:register_models", "timm")
