"""Lays out `--help` as plain text. Typer's tables cut long flags and variables off in a narrow terminal."""

import textwrap
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand

_LIST_COLUMNS = 76  # With its indent, a list fits in 80.


class SectionedCommand(TyperCommand):
    """Groups a command's flags under the headings that they name."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if row := param.get_help_record(ctx):
                heading = getattr(param, "rich_help_panel", None) or f"{param.param_type_name.title()}s"
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def name_list(heading: str, names: Iterable[str]) -> str:
    """Return a paragraph that Typer does not wrap again, since it would break a name at its hyphen."""
    text = f"{heading}: {', '.join(sorted(names))}."
    return "\b\n" + textwrap.fill(text, _LIST_COLUMNS, break_on_hyphens=False)
