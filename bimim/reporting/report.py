"""The self-contained report.html, and the display names of the keys of metrics.json.

This module imports no matplotlib. `bimim.reporting.plots` draws the figures.
"""

import base64
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from bimim.utils.files import write_bytes, write_text

METRIC_NAMES = {
    "oa": "OA", "aa": "AA", "kappa": "Kappa", "f1": "F1", "miou": "mIoU", "map": "mAP", "micro_map": "micro mAP",
    "rmse": "RMSE", "mae": "MAE", "r2": "R²", "iou": "IoU", "ap": "AP", "accuracy": "Accuracy", "count": "Scored",
    "knn": "kNN", "linear": "Linear", "precision": "Precision (user's)", "recall": "Recall (producer's)",
    "change_f1": "Change F1", "change_precision": "Change precision", "change_recall": "Change recall",
}  # fmt: skip
WINDOW_OVERLAP_KEY, CHIP_OVERLAP_KEY = "windows_with_training_pixel", "overlapping_chips"
LOGISTIC_BASELINE, FOREST_BASELINE, CONSTANT_BASELINE = "logistic_regression", "pixel_forest", "constant"
NEAREST_PIXEL_BASELINE, SVM_BASELINE, WINDOW_SVM_BASELINE = "nearest_training_pixel", "svm", "svm_window_means"
CHANGE_VECTOR_BASELINE, PAIR_FOREST_BASELINE, SERIES_FOREST_BASELINE = "change_vector", "pair_forest", "series_forest"
BASELINE_NAMES = {
    CHANGE_VECTOR_BASELINE: "a threshold on the change vector's length",
    PAIR_FOREST_BASELINE: "a random forest on both dates",
    SERIES_FOREST_BASELINE: "a random forest on the gap-filled series",
    LOGISTIC_BASELINE: "logistic regression on band statistics",
    FOREST_BASELINE: "a random forest on pixels",
    NEAREST_PIXEL_BASELINE: "the nearest training pixel's label, without the image",
    SVM_BASELINE: "an SVM on pixels",
    WINDOW_SVM_BASELINE: "a tuned SVM on 7 x 7 means",
    CONSTANT_BASELINE: "the best constant prediction",
}


@dataclass
class Section:
    title: str
    text: str = ""
    table: list[list[Any]] = field(default_factory=list)  # the first row is the header
    figures: list[Any] = field(default_factory=list)  # matplotlib figures or PNG bytes
    listing: str = ""


def write_report(path: Path, title: str, headline: dict[str, str], sections: list[Section], summary: str = "") -> None:
    """Write an HTML page with embedded figures. The `headline` values and the `summary` precede the `sections`."""
    environment = Environment(loader=PackageLoader("bimim"), autoescape=True, trim_blocks=True)
    environment.filters["png"] = lambda figure: base64.b64encode(encode_png(figure)).decode()
    template = environment.get_template("report.html.jinja")
    write_text(path, template.render(title=title, headline=headline, sections=sections, summary=summary))


def encode_png(figure: Any, metadata: dict[str, str] | None = None) -> bytes:
    """Render a matplotlib `figure` without pyplot or a global setting. PNG bytes are returned unchanged."""
    if isinstance(figure, bytes):
        return figure
    for text in figure.findobj(lambda artist: hasattr(artist, "set_parse_math")):
        text.set_parse_math(False)  # a class name with dollar signs is text, not TeX
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, metadata=metadata, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def save_figures(sections: list[Section], directory: Path) -> None:
    """Save each section's first figure under its title. The sections keep the PNGs, so no figure is rendered twice."""
    for section in sections:
        section.figures = images = [*map(encode_png, section.figures)]
        if images:
            write_bytes(directory / f"{re.sub(r'[^a-z]+', '_', section.title.lower())}.png", images[0], durable=False)
