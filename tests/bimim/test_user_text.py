"""Model cards and figures render users' text literally, and figures change no global state."""

import html
import subprocess
import sys

import pytest
from markdown import markdown
from matplotlib.figure import Figure

import bimim
from bimim.models.serialization import save_pretrained
from bimim.reporting.report import encode_png

NAMES = ["![x](http://example.invalid/a.png)", "*bold* _a_ `code` a_b", "<img src=x> &amp; a|b", "C:\\data\\*"]


@pytest.mark.parametrize("name", NAMES)
def test_model_card_renders_text_literally(tmp_path, name):
    save_pretrained(bimim.create_model("vit_nano"), tmp_path, {"data": {"name": name}})
    page = markdown((tmp_path / "README.md").read_text(), extensions=["tables"])
    cell = page.partition("<td>name</td>\n<td>")[2].partition("</td>")[0]
    assert "<" not in cell and html.unescape(cell).replace("\\:", ":") == name  # this renderer lacks CommonMark's `\:`


def test_figure_draws_invalid_tex_as_text():
    figure = Figure(figsize=(1, 1))
    figure.subplots().set_xticks([0], ["$\\unknown{$"])
    assert encode_png(figure).startswith(b"\x89PNG")


def test_figures_leave_matplotlib_settings_and_backend_unchanged():
    script = (
        "import sys; from bimim.reporting.report import encode_png; assert 'matplotlib' not in sys.modules\n"
        "import numpy; from matplotlib import rcParams; initial = rcParams.copy()\n"
        "from bimim.reporting.plots import plot_heatmap\n"
        "encode_png(plot_heatmap(numpy.eye(1), ['a'], ['b'], 'y', 'x'))\n"
        "print(dict.__eq__(initial, rcParams) and 'matplotlib.pyplot' not in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
