"""Show which bands and which locations a model's outputs depend on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bimim.errors import require
from bimim.models.native import NativeEncoder
from bimim.options import parse
from bimim.pretrained.loading import from_pretrained
from bimim.reporting.report import save_figures, write_report
from bimim.runtime.inference import start_inference
from finetune.commands.evaluate import open_evaluator
from finetune.evaluation.explanation import build_encoder_sections, build_native_sections, build_wavelet_sections
from finetune.evaluation.options import EvaluationOptions
from finetune.models.networks.wavelet import WaveletNet

log = logging.getLogger("bimim.finetune")


@dataclass(kw_only=True)
class ExplainOptions(EvaluationOptions):
    """Takes labelled data and a fine-tuned model, or an encoder for the role of each band alone."""


def explain_model(options: ExplainOptions) -> Path:
    """Write the attribution figures of `options.ref` to `options.out`, and return the path of the report."""
    with start_inference(options) as (accelerator, runtime):
        require(accelerator.num_processes == 1, "`bimim explain` runs on one process.")
        directory, model = options.check_output_directory(accelerator), from_pretrained(options.ref).to(runtime.device)
        has_dates = getattr(model, "date_layout", None) or options.time_series or options.after
        require(not has_dates, "`bimim explain` is for one date. A time series' report.html shows which dates matter.")
        require(
            getattr(model, "input_mode", None) != "window",
            f"{options.ref} labels a window's centre. `bimim explain` is for models of chips and of dense maps.",
        )
        name = getattr(model.encoder.config, "embedding", None)
        require(name not in ("stacked", "grouped"), f"{options.ref} has the {name} embedding, which weighs no bands.")
        with open_evaluator(model.get_settings(), options, directory, accelerator, runtime) as (evaluator, split):
            indices = np.arange(len(evaluator.dataset.chips))
            indices = split.evaluation_indices if split and len(split.evaluation_indices) else indices
            headline = {"Chips": f"{len(indices):,}"}
            options.save_settings(directory)
            if isinstance(model.encoder, WaveletNet):
                sections = build_wavelet_sections(model, evaluator, indices)
            elif isinstance(model.encoder, NativeEncoder):
                sections = build_native_sections(model, evaluator, indices, directory)
            else:
                headline |= {"Embedding": str(name), "Uniform weight": f"{100 / len(model.bands):.1f} %"}
                sections = build_encoder_sections(model, evaluator, indices, directory)
    save_figures(sections, directory)
    write_report(directory / "report.html", f"Explanation: {directory.name}", headline, sections)
    log.info(f"Report: {directory / 'report.html'}")
    return directory / "report.html"


def main(arguments: Sequence[str]) -> Path:
    return explain_model(parse(ExplainOptions, arguments, "explain", positional=["ref"]))
