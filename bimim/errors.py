"""Errors in the user's input, and helpers for their messages. Commands print them without a traceback."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Invalid input. The message names the file or option, the cause and the remedy."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def require_positive(options: object, *names: str, prefix: str = "") -> None:
    """Reject each field of `options` in `names` that is neither None nor above 0. `prefix` is the option group."""
    for name in names:
        value = getattr(options, name)
        require(value is None or value > 0, f"{format_flag(prefix + name)} must be above 0, not {value}.")


def require_fraction(options: object, *names: str, prefix: str = "") -> None:
    """As `require_positive`, for the range [0, 1]."""
    for name in names:
        value = getattr(options, name)
        require(value is None or 0 <= value <= 1, f"{format_flag(prefix + name)} must be from 0 to 1, not {value}.")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and append the count of the others."""
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise `UserError` with the command that installs `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}. In the BIMIM checkout, run: pip install '.[{extra}]'") from error
