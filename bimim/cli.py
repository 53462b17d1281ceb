"""The `bimim` command. It finds subcommands through entry points and imports only the one that it runs."""

import ast
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from io import StringIO, TextIOWrapper
from pathlib import Path
from typing import Any

from bimim.errors import UserError, require
from bimim.help import HELP_FLAGS, CommandHelp, HelpExit
from bimim.packages import prefer_own_packages
from bimim.utils.imports import pause_garbage_collection

Command = Callable[[Sequence[str]], Any]
COMMAND_GROUP = "bimim.commands"


def main(arguments: Sequence[str] | None = None) -> None:
    run_as_program(dispatch_command, arguments)


def dispatch_command(arguments: Sequence[str]) -> Any:
    """Run a subcommand, as in `dispatch_command(["verify", "data/shards"])`. Invalid input raises `UserError`.

    Training commands return their metrics, or None if they were stopped.
    """
    name, commands = arguments[0] if arguments else "--help", entry_points(group=COMMAND_GROUP)
    if name in HELP_FLAGS:
        rows = "".join(f"  {command:<10}{summary}\n" for command, summary in list_commands().items())
        return print(f"usage: bimim COMMAND [options]\n\n{rows}\n`bimim COMMAND --help` lists a command's options.")
    if name == "--version":
        return print(version("bimim"))
    require(name in commands.names, f"There is no command {name!r}. `bimim --help` lists them.")
    with prefer_own_packages(commands[name].module):
        with pause_garbage_collection(commands[name].module):
            command = commands[name].load()
        return command(arguments[1:])


def list_commands() -> dict[str, str]:
    """Return each command's summary: the first line of its module's docstring, read without importing the module."""
    summaries = {}
    for entry in entry_points(group=COMMAND_GROUP):
        spec: Any = find_spec(entry.module)
        summaries[entry.name] = (ast.get_docstring(ast.parse(Path(spec.origin).read_bytes())) or "").partition("\n")[0]
    return summaries


def describe_command(name: str) -> CommandHelp:
    """Return what `bimim <name> --help-all` prints, as data."""
    try:
        with redirect_stdout(StringIO()):
            dispatch_command([name, "--help-all"])
    except HelpExit as help_exit:
        return help_exit.command_help
    raise UserError(f"The command {name!r} has no --help-all.")


def run_as_program(command: Command, arguments: Sequence[str] | None = None) -> None:
    """Run `command`, and report a `UserError` or `OSError` as one message and exit status 2."""
    configure_logging()
    if isinstance(sys.stdout, TextIOWrapper):  # a job's log may be ASCII, unlike names and tables
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(sys.argv[1:] if arguments is None else arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def configure_logging() -> None:
    logger = logging.getLogger("bimim")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
