"""What `check` and `bench` share in showing and saving results."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]
Item = TypeVar("Item")
_SAVE_EVERY = 2.0  # seconds


class ResultFile:
    """A JSON file that is always whole, and at most a moment behind, should the run be cut short."""

    def __init__(self, path: Path | None, command: str, **header: Any) -> None:
        self.path = path
        self.rows: list[Row] = []
        self.content = {"command": command, **header, "complete": False, "results": self.rows}
        if path and path.is_dir():
            raise IsADirectoryError(f"{path} is a folder; give the name of a file to write")
        self.save()  # An unwritable path fails now, not after the run.

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if time.monotonic() > self._saved + _SAVE_EVERY:
            self.save()

    def save(self, **more: Any) -> None:
        self.content |= more
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_name(f"{self.path.name}.partial")
            partial.write_text(json.dumps(self.content, indent=1))
            partial.replace(self.path)
        self._saved: float = time.monotonic()


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    """The bar goes to standard error, and what is printed meanwhile appears above it."""
    console = Console(stderr=True)
    hidden = not (console.is_terminal and Console().is_terminal)
    return progress.track(items, description, total, console=console, transient=True, disable=hidden)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:  # A log has no width to fit.
        console.width = 240
    console.print(table)


def shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
