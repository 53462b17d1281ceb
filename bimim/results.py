"""The objects that the functions of `bimim.api` return. Each displays a summary, as text or in a notebook."""

import html
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

_REPORT_TITLE = re.compile(r"<h1>(.*?)</h1>", re.DOTALL)
_REPORT_HEADLINE = re.compile(r"<dt>(.*?)</dt>\s*<dd>(.*?)</dd>", re.DOTALL)
_REPORT_VERDICT = re.compile(r'<p class="verdict">(.*?)</p>', re.DOTALL)


@dataclass(repr=False)
class RunResult:
    """The result of training or evaluating a model. It is accepted wherever a model is.

    Attributes:
        metrics: The scores and baselines, as in `metrics.json`.
        run_directory: The directory `out`, with the metrics, the report and, after training, the model.
        model_source: What `model` is loaded from: a reference, or the loaded model that was evaluated.
    """

    metrics: dict[str, Any]
    run_directory: Path
    model_source: Any

    @cached_property
    def model(self) -> Any:
        """The trained or evaluated model, loaded on first use. With `repeats`, it is that of the first seed."""
        import torch

        from bimim.pretrained.loading import from_pretrained

        if isinstance(self.model_source, torch.nn.Module):
            return self.model_source
        with torch.random.fork_rng(devices=[]):  # building a model draws its initial weights
            return from_pretrained(self.model_source)

    @property
    def report_path(self) -> Path:
        """The full report, `report.html`."""
        return self.run_directory / "report.html"

    def __fspath__(self) -> str:
        return str(self.run_directory)

    def __repr__(self) -> str:
        title, headline, verdict = self._read_summary()
        return "\n".join(filter(None, [title, *(f"  {name}: {value}" for name, value in headline), verdict]))

    def _repr_html_(self) -> str:
        title, headline, verdict = self._read_summary()
        rows = "".join(
            f"<tr><th>{html.escape(name)}</th><td>{html.escape(value)}</td></tr>" for name, value in headline
        )
        return f"<h4>{html.escape(title)}</h4><table>{rows}</table><p>{html.escape(verdict)}</p>"

    def _read_summary(self) -> tuple[str, list[tuple[str, str]], str]:
        """Return the report's title, headline and verdict as plain text. Its markup is never passed on."""
        if not self.report_path.is_file():
            return f"{self.report_path} no longer exists.", [], ""
        page = self.report_path.read_text(encoding="utf-8", errors="replace")
        headline = [(html.unescape(name), html.unescape(value)) for name, value in _REPORT_HEADLINE.findall(page)]
        title, verdict = (html.unescape(" ".join(part.findall(page))) for part in (_REPORT_TITLE, _REPORT_VERDICT))
        return title, [*headline, ("Report", str(self.report_path))], verdict


@dataclass(repr=False)
class _TextResult:
    summary: str

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.summary)}</pre>"


@dataclass(repr=False)
class ImageryResult(_TextResult):
    """The result of `inspect_imagery`.

    Attributes:
        summary: The text that `bimim inspect` prints.
        metadata: The bands, units, size, CRS, calibration and statistics, as `bimim inspect --json` prints them.
    """

    metadata: dict[str, Any]


@dataclass(repr=False)
class ShardResult(_TextResult):
    """The result of `build_shards` and `build_index`. It is accepted as `data` by `pretrain_encoder`.

    Attributes:
        summary: The text that `bimim shard` or `bimim index` prints.
        directory: The directory with the shards or the index, and `manifest.json`.
        chip_count: The number of chips in all shards, or of samples in the index.
        bands: The names of the stored bands, in order.
    """

    directory: Path
    chip_count: int
    bands: list[str]

    def __fspath__(self) -> str:
        return str(self.directory)
