"""The directory of a run. It belongs to one set of settings, and is locked by one command at a time."""

import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from accelerate import Accelerator

from bimim.errors import UserError, format_flag, require
from bimim.models.serialization import is_model_complete
from bimim.runtime.distributed import run_on_main
from bimim.training.migration import FORMAT_VERSION, IMPLICIT_SETTINGS, UNUSED_SETTINGS, read_format_version
from bimim.training.options import OPERATIONAL_OPTIONS, TrainingOptions
from bimim.utils.files import list_directory, lock_directory, parse_versioned_json, write_json, write_text

log = logging.getLogger(__name__)


class RunDirectory:
    """The paths of a run's files. `identity` holds the settings that must match when the run resumes."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config, self.identity = self.path / "config.yaml", self.path / "run.json"
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"
        self.metrics, self.report = self.path / "metrics.json", self.path / "report.html"
        self.tensorboard, self.stop_file = self.path / "tensorboard", self.path / "stop"
        self.index = self.path / "index"  # of data that has none, built before the run starts

    @contextmanager
    def acquire_run(
        self,
        accelerator: Accelerator,
        options: TrainingOptions,
        step_count: int,
        resolved: dict[str, Any],
        operational: Sequence[str] = (),
    ) -> Iterator[None]:
        """Lock the directory, to start a run or to resume one with the same settings. Every rank calls this.

        Args:
            accelerator: The ranks.
            options: Stored as config.yaml.
            step_count: The length of the run, which may grow but not shrink.
            resolved: Values that are compared instead of the options of the same name, such as a path's fingerprint.
            operational: The task's options that may change when the run resumes.
        """
        settings, ignored = json.loads(json.dumps(options.export_settings())), (*OPERATIONAL_OPTIONS, *operational)
        identity = _flatten_settings({key: value for key, value in (settings | resolved).items() if key not in ignored})

        def lock_and_store() -> None:
            self._check_settings(identity, step_count)
            stack.enter_context(lock_directory(self.path))
            self._check_settings(identity, step_count)  # another command may have held the lock until now
            version = read_format_version(self.path)
            write_json(self.identity, {"format_version": version, "steps": step_count, "settings": identity})
            write_text(self.config, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
            self.stop_file.unlink(missing_ok=True)

        with ExitStack() as stack:
            run_on_main(accelerator, lock_and_store)
            yield

    def read_final_metrics(self, step_count: int) -> dict[str, Any] | None:
        """Return the metrics, if the run has all its results for `step_count` steps and none of them is corrupt."""
        if not self.metrics.is_file():
            return None
        has_report = self.report.is_file() and self.report.read_bytes().rstrip().endswith(b"</html>")
        with suppress(ValueError, KeyError, TypeError):
            if (metrics := json.loads(self.metrics.read_bytes()))["steps"] != step_count:
                return None
            if has_report and is_model_complete(self.model):
                return metrics
        log.warning(f"The results in {self.path} are missing or corrupt, and are made again from its last checkpoint.")
        return None

    def check_is_run_or_empty(self) -> None:
        is_usable = self.identity.is_file() or list_directory(self.path) in ([], [self.index])
        require(is_usable, f"{self.path} is not empty and holds no run. Choose another --out.")

    def _check_settings(self, identity: dict[str, Any], step_count: int) -> None:
        self.check_is_run_or_empty()
        if not self.identity.is_file():
            return
        stored = parse_versioned_json(self.identity.read_bytes(), self.identity, FORMAT_VERSION)
        implicit = (item for *_, values in IMPLICIT_SETTINGS for item in _flatten_settings(values).items())
        expected = {name: value for name, value in implicit if name in identity} | stored["settings"]
        differences = [
            f"{format_flag(name)} is {identity.get(name)} (the run has {value})"
            for name, value in expected.items()
            if identity.get(name) != value and name not in UNUSED_SETTINGS.get(read_format_version(self.path), ())
        ]
        if step_count < stored["steps"]:
            differences.append(f"--steps is {step_count} (the run has {stored['steps']}, and can only grow)")
        if differences:
            raise UserError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                f"Resume it with --config {shlex.quote(str(self.config))} or choose another --out."
            )


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for name, value in settings.items():
        flattened |= _flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flattened
