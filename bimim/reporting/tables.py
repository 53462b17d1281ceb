"""Tables for a terminal."""


def format_text_table(table: list[list[str]]) -> str:
    """Return `table`, whose first row is the header, with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
