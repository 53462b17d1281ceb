"""`--help` and `--help-all`, rendered from an options dataclass and the docstrings of its fields."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import accumulate, pairwise
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from bimim.errors import format_flag

HELP_FLAGS = {"-h", "--help", "--help-all"}
SCREEN_LINES, SCREEN_COLUMNS = 40, 100
# `--help` lists these options first, then as many other ungrouped options as fit the screen.
_MAIN_OPTIONS = """
    config data labels out init task steps epochs batch-size optimizer.lr image-size model.name mask.ratio network
    aoi collection dates
    split shots classes chip json picture probabilities confidence novelty min-area like count spacing windows
    overlap overwrite bands file-bands modalities extra scale offset pixel-size mask-clouds repeats seed
"""


@dataclass(frozen=True)
class OptionHelp:
    flag: str  # `--optimizer.*` for the heading of a group, which has no type and no default
    type: str
    default: str  # empty for None
    description: str


@dataclass(frozen=True)
class CommandHelp:
    usage: str
    description: str
    options: list[OptionHelp]


class HelpExit(SystemExit):
    """Ends a command with status 0 after its help was printed."""

    command_help: CommandHelp


def build_command_help(
    options_class: type,
    command: str,
    positional: Sequence[str],
    defaults: Any,
    selected_recipes: list[str],
    recipes: Collection[str],
) -> CommandHelp:
    """Describe `options_class`. `defaults` has each option's value under `selected_recipes`, by dotted name."""
    options = [*_describe_options(options_class, defaults, [name.rstrip(".") for name in positional])]
    description = " ".join((options_class.__doc__ or "").split())
    if selected_recipes:
        selection = ", ".join(selected_recipes)
        description += f" The defaults are those of the recipe {selection}; add --config NAME for another."
        options.insert(0, OptionHelp("--config", "str", selection, f"A YAML file, or one of: {', '.join(recipes)}."))
        options.append(OptionHelp("--print-config", "", "", "Print the resolved options as YAML, and exit."))
    return CommandHelp(" ".join(["bimim", command, *map(str.upper, positional), "[options]"]), description, options)


def exit_with_help(command_help: CommandHelp, is_full: bool) -> NoReturn:
    """Print every option with its type if `is_full`, and otherwise one screen of first sentences."""
    lines = [f"usage: {command_help.usage}", "", *textwrap.wrap(command_help.description, SCREEN_COLUMNS), ""]
    lines += _format_row("option", "default", "description")
    if is_full:
        for option in command_help.options:
            text = f"{option.description} [{option.type}]" if option.type else option.description
            lines += [""] * option.flag.endswith("*") + _format_row(option.flag, option.default, text)
    else:
        options = {option.flag[2:]: option for option in command_help.options}
        names = dict.fromkeys([*_MAIN_OPTIONS.split(), *(name for name in options if "." not in name)])
        rows = [
            _format_row(option.flag, option.default, re.split(r"(?<=\.) (?=[A-Z`-])", option.description)[0])
            for option in filter(None, map(options.get, names))
        ]
        for row, line_count in zip(rows, accumulate(map(len, rows), initial=len(lines) + 2), strict=False):
            lines += row if line_count + len(row) <= SCREEN_LINES else []
        lines += ["", "--help-all lists every option, with its type and full description."]
    print("\n".join(lines))
    help_exit = HelpExit(0)
    help_exit.command_help = command_help
    raise help_exit


def _describe_options(options_class: Any, defaults: Any, skipped: list[str], prefix: str = "") -> Iterator[OptionHelp]:
    descriptions = _read_field_docstrings(options_class)
    for option in sorted(fields(options_class), key=lambda option: is_dataclass(option.type)):
        name, description = prefix + option.name, " ".join(descriptions.get(option.name, "").split())
        if is_dataclass(option.type):
            yield OptionHelp(f"{format_flag(name)}.*", "", "", " ".join((option.type.__doc__ or "").split()))
            yield from _describe_options(option.type, defaults, skipped, f"{name}.")
        elif name not in skipped:
            default = "" if defaults[name] is None else json.dumps(defaults[name]).strip('"')
            yield OptionHelp(format_flag(name), _format_type(option.type), default, description)


def _read_field_docstrings(options_class: type) -> dict[str, str]:
    """Return the string literal below each field, inherited fields included. Python does not store them."""
    docstrings = {}
    for base in filter(is_dataclass, reversed(options_class.__mro__)):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for statements in pairwise(definition.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    docstrings[name] = docstring
    return docstrings


def _format_type(option_type: Any) -> str:
    if get_origin(option_type) in (Literal, Union, UnionType):
        return " | ".join(_format_type(member) for member in get_args(option_type) if member is not NoneType)
    return option_type.__name__ if isinstance(option_type, type) else str(option_type)


def _format_row(flag: str, default: str, description: str) -> list[str]:
    columns = f"  {f'{flag:<18} {default}':<27} "
    layout: dict[str, Any] = {"initial_indent": columns, "subsequent_indent": " " * 30, "break_on_hyphens": False}
    return textwrap.wrap(description, SCREEN_COLUMNS, **layout) or [columns.rstrip()]
