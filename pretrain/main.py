"""Pretrain an encoder on shards; with no arguments, on simulated scenes."""

from collections.abc import Sequence
from typing import Any

from bimim.cli import run_as_program
from bimim.demo import prepare_pretraining
from bimim.pretrained.loading import has_encoder
from bimim.training.migration import parse_for_run
from pretrain.options import PretrainOptions
from pretrain.run import pretrain


def main(arguments: Sequence[str]) -> dict[str, Any] | None:
    return pretrain(parse_arguments(arguments or prepare_pretraining()))


def parse_arguments(arguments: Sequence[str]) -> PretrainOptions:
    options = parse_for_run(PretrainOptions, arguments, "pretrain", "nano")
    if not options.time_series:
        return options
    recipe = "chip_series" if has_encoder(options.init) else "pixel_series"
    return parse_for_run(PretrainOptions, arguments, "pretrain", recipe)


if __name__ == "__main__":
    run_as_program(main)
