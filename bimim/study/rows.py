"""Expands the YAML of a study into rows."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import inf, prod
from typing import Any

from bimim.errors import UserError, format_flag, format_truncated_list, require

MAX_RUNS = 10_000


@dataclass(kw_only=True)
class Row:
    """One configuration, which is run once for each seed. The fields are the keys of the YAML."""

    name: str
    command: str = "finetune"
    options: str = ""
    init: str | None = None  # the initial model
    pretrain: str | None = None  # or the options of the pretraining run that produces it
    program: str | None = None  # a module whose `main` replaces `bimim pretrain`
    seconds: float | None = None  # the duration of pretraining
    reported: float | str | None = None  # the published result
    seeds: int = 3

    def __post_init__(self) -> None:
        self.name, self.command = str(self.name), str(self.command).strip().lower()
        for arguments in (self.options, self.pretrain):
            shlex.split(arguments or "")  # raises on unbalanced quotes
        require(isinstance(self.seeds, int) and self.seeds > 0, f"seeds must be an integer above 0, not {self.seeds}.")
        require(self.init is None or self.pretrain is None, f"The row {self.name} has both init and pretrain.")
        require(self.command in ("finetune", "probe"), f"command must be finetune or probe, not {self.command}.")
        is_duration = isinstance(self.seconds, int | float) and 0 < self.seconds < inf
        require(is_duration or self.seconds is None, f"seconds must be numbers above 0, not {self.seconds}.")

    @property
    def label(self) -> str:
        return f"{self.name}, {self.seconds:g} s" if self.seconds else self.name

    @property
    def directory_name(self) -> str:
        return "-".join(re.findall(r"[^\W_]+", self.label.lower()))[:100] or "row"


def read_rows(study: dict[str, Any], source_name: str) -> list[Row]:
    """Return the rows of `study`. Its top-level keys are defaults, to whose options a row's are appended."""
    entries = study.pop("rows", [{"name": ""}] if "grid" in study else None)
    try:
        rows = [Row(**fields) for entry in entries for fields in _expand_entry(study, entry)]
    except (TypeError, AttributeError, ValueError, KeyError) as error:
        raise UserError(
            f"{source_name} must list `rows`, each with a `name` and any of `command`, `options` (its command-line "
            "flags), `init`, `pretrain`, `grid`, `seconds`, `program`, `reported` and `seeds` "
            f"({str(error).removeprefix('Row.__init__() ')})."
        ) from None
    name_counts = Counter(row.directory_name for row in rows)
    duplicates = sorted({row.label for row in rows if name_counts[row.directory_name] > 1})
    require(not duplicates, f"Rows of {source_name} have nearly the same name: {format_truncated_list(duplicates)}.")
    return rows


def _expand_entry(defaults: dict[str, Any], entry: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a row's fields for each grid point and each duration. Both apply to pretraining, if there is any."""
    fields = defaults | entry
    for key in ("options", "pretrain"):
        if fields.get(key) is not None:
            fields[key] = f"{defaults.get(key) or ''} {entry.get(key, '')}"
    stage = "options" if fields.get("pretrain") is None else "pretrain"
    grid = {name: _wrap_in_list(values) for name, values in (fields.pop("grid", None) or {}).items()}
    durations = _wrap_in_list(fields.get("seconds") if stage == "pretrain" else None)
    require(stage == "pretrain" or not entry.get("seconds"), f"The row {fields['name']} has seconds, but no pretrain.")
    require(prod(map(len, [durations, *grid.values()])) <= MAX_RUNS, f"A study is limited to {MAX_RUNS:,} runs.")
    for seconds, *values in product(durations, *grid.values()):
        point = {format_flag(name.lstrip("_")): _format_value(value) for name, value in zip(grid, values, strict=True)}
        name = ", ".join(filter(None, [str(fields["name"]), *(f"{flag[2:]} {value}" for flag, value in point.items())]))
        arguments = shlex.join(f"{flag}={value}" for flag, value in point.items())
        yield fields | {"name": name, "seconds": seconds, stage: f"{fields.get(stage) or ''} {arguments}"}


def _wrap_in_list(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def _format_value(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
