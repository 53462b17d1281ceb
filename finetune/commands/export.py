"""Export a model to ONNX, including its input normalisation."""

import json
import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bimim.errors import import_extra, require, require_positive
from bimim.models.config import InputSpec
from bimim.options import parse
from bimim.pretrained.loading import from_pretrained
from bimim.utils.files import check_output_path, write_atomically

log = logging.getLogger("bimim.finetune")
# The maximum RMS error against PyTorch, as a fraction of the outputs' standard deviation.
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.2
_MAX_FILE_BYTES = 2**31  # of a protobuf message


@dataclass(kw_only=True)
class ExportOptions:
    """Writes MODEL as a file that takes raw values (batch, bands, size, size), with NaN for nodata."""

    model: str = ""
    out: str | None = None
    """The .onnx file."""
    image_size: int | None = None
    """The height and width of the input; by default, that of the training chips or tiles."""
    int8: bool = False
    """Quantize the linear layers to 8 bits."""
    overwrite: bool = False
    """Replace an existing file at --out."""

    def __post_init__(self) -> None:
        require(self.out and self.out.lower().endswith(".onnx"), "--out must be a file name that ends in .onnx.")
        require_positive(self, "image_size")


def main(arguments: Sequence[str]) -> None:
    export_onnx(parse(ExportOptions, arguments, "export", positional=["model"]))


@torch.random.fork_rng(devices=[])  # building the model draws its initial weights
def export_onnx(options: ExportOptions) -> Path:
    """Write `options.out` and return it. The file is kept only if ONNX Runtime reproduces PyTorch's outputs."""
    out = check_output_path(str(options.out), suffixes=[".onnx"], allow_directory=False)
    require(options.overwrite or not out.exists(), f"{out} exists. Pass --overwrite, or choose another --out.")
    onnx, onnxruntime, _ = (import_extra(name, "onnx") for name in ("onnx", "onnxruntime", "onnxscript"))
    model = from_pretrained(options.model)
    require(not getattr(model, "date_layout", None), f"{options.model} takes several dates, and cannot be exported.")
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    message = f"{options.model} has {weight_bytes / 1e9:.1f} GB of weights, and an ONNX file holds at most 2.1 GB."
    require(weight_bytes < _MAX_FILE_BYTES, f"{message} Export a smaller model.")
    spec, config, head = model.encoder.config.input, model.config, model.get_settings().get("head", {})
    size = options.image_size or (config.chip_size if getattr(model, "resizes_input", False) else config.image_size)
    graph = _build_graph(model, _generate_images(spec, 2, size), options.int8, onnx)
    metadata = {name: getattr(spec, name) for name in ("bands", "units", "pixel_size", "levels")} | {"task": "embed"}
    metadata |= {name: head[name] for name in ("task", "classes", "codes") if name in head}
    onnx.helper.set_model_props(graph, {name: json.dumps(value) for name, value in metadata.items()})
    images = _generate_images(spec, 5, size)
    with write_atomically(out) as temporary_path, torch.no_grad():
        onnx.save(graph, temporary_path, format="protobuf")
        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        expected, (actual,) = model(images).numpy(), session.run(None, {"image": images.numpy()})
        error = float(np.sqrt(np.mean((actual - expected) ** 2)) / max(expected.std(), 1e-9))
        require(
            error <= (_INT8_TOLERANCE if options.int8 else _TOLERANCE),
            f"The ONNX model differs from PyTorch by {error:.2%} of the outputs' standard deviation, so it was not "
            f"written.{' Omit --int8.' * options.int8}",
        )
    log.info(f"{out}: {out.stat().st_size / 1e6:.1f} MB, input (batch, {len(spec.bands)}, {size}, {size}).")
    log.info(f"It differs from PyTorch by {error:.1e} of the outputs' standard deviation.")
    return out


def _build_graph(model: Any, example: torch.Tensor, is_quantized: bool, onnx: Any) -> Any:
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory() as directory, ExitStack() as cleanup:
        cleanup.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        # `Sequential` hides the optional parameters of `forward`.
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["output"]}
        module, shapes = torch.nn.Sequential(model).eval(), ({0: torch.export.Dim("batch")},)
        program: Any = torch.onnx.export(module, (example,), dynamic_shapes=shapes, verbose=False, **names)
        graph = program.model_proto
        for item in (*graph.graph.node, *graph.graph.value_info, *graph.graph.input, *graph.graph.output, graph.graph):
            del item.metadata_props[:]  # stack traces, with the paths of this machine
        if not is_quantized:
            return graph
        del graph.graph.value_info[:]
        path, quantization = f"{directory}/int8.onnx", import_extra("onnxruntime.quantization", "onnx")
        quantization.quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        return onnx.load(path)


def _generate_images(spec: InputSpec, count: int, size: int) -> torch.Tensor:
    """Return (count, bands, size, size) of smooth random fields around each band's mean, with four nodata pixels."""
    noise = torch.randn(count, 1 + len(spec.bands), 6, 6, generator=torch.Generator().manual_seed(count))
    fields = F.interpolate(0.8 * noise[:, :1] + 0.4 * noise[:, 1:], size, mode="bicubic")
    images = torch.tensor(spec.mean)[:, None, None] + torch.tensor(spec.std)[:, None, None] * fields
    images[0, :, :2, :2] = torch.nan
    return images
