"""Train a classifier or a mapping model on a few labels."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from bimim.cli import run_as_program
from bimim.errors import UserError
from bimim.help import HELP_FLAGS
from bimim.options import parse
from bimim.training.migration import parse_for_run
from finetune.data.records import LabelledSet
from finetune.options import FinetuneOptions
from finetune.run import find_labels, finetune
from finetune.tasks.base import get_task, select_task

_PRINTING_FLAGS = {*HELP_FLAGS, "--print-config", "--print_config"}


def main(arguments: Sequence[str]) -> dict[str, Any] | None:
    return finetune(*parse_arguments(arguments))


def parse_arguments(arguments: Sequence[str]) -> tuple[FinetuneOptions, LabelledSet]:
    """Return the options and the labelled set, which selects the recipe unless --config does."""
    flags, recipe = [argument for argument in arguments if argument not in _PRINTING_FLAGS], "classify"
    # The help and the configuration are printed even if there are no labels.
    with suppress(UserError) if len(flags) < len(arguments) else nullcontext():
        options = parse(FinetuneOptions, flags, "finetune", recipe=recipe)
        requested_task = options.task if any(flag.startswith("--task") for flag in flags) else None
        recipe = get_task(requested_task or recipe).recipe
        labelled = find_labels(options)
        recipe = select_task(labelled, requested_task, options.data_name).select_recipe(options)
    return parse_for_run(FinetuneOptions, arguments, "finetune", recipe), labelled


if __name__ == "__main__":
    run_as_program(main)
