"""MkDocs hooks: include pages from outside docs/, and generate the command reference."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from bimim.cli import describe_command, list_commands

REPOSITORY_DIRECTORY = Path(__file__).parents[1]
PAGE_NAMES_BY_PATH = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    "bimim/pretrained/weights/bimim-tiny-s2/README.md": "bimim-tiny-s2.md",
}
COMMANDS_MARKER = "<!-- commands -->"
_RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
_ANGLE_BRACKET_OUTSIDE_CODE = re.compile(r"<(?=[^`]*(?:`[^`]*`[^`]*)*$)")


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path, page_name in PAGE_NAMES_BY_PATH.items():
        files.append(File.generated(config, page_name, abs_src_path=str(REPOSITORY_DIRECTORY / path)))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Convert links from repository paths to site paths, so that the same source works in both."""
    source_directory = Path(str(page.file.abs_src_path)).parent.relative_to(REPOSITORY_DIRECTORY).as_posix()

    def convert_link(match: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(source_directory, match[0]))
        site_path = PAGE_NAMES_BY_PATH.get(path, path.removeprefix("docs/"))
        return posixpath.relpath(site_path, posixpath.dirname(page.file.src_uri) or ".")

    markdown = _RELATIVE_LINK.sub(convert_link, markdown)
    if COMMANDS_MARKER not in markdown:
        return markdown
    return markdown.replace(COMMANDS_MARKER, "\n".join(map(format_command, list_commands())))


def format_command(name: str) -> str:
    command = describe_command(name)
    lines = [f"## bimim {name}", "", command.description, "", f"```text\n{command.usage}\n```", ""]
    lines += ["| Option | Type | Default | Description |", "|---|---|---|---|"]
    for option in command.options:
        cells = [f"`{text}`" if text else "" for text in (option.flag, option.type, option.default)]
        description = _ANGLE_BRACKET_OUTSIDE_CODE.sub("&lt;", " ".join(option.description.split()))
        lines.append(f"| {' | '.join(cells)} | {description} |")
    return "\n".join([*lines, ""])
