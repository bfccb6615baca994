"""The result of `explain` and of `profile`."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

Row = TypeVar("Row")


class Table(tuple[Row, ...]):
    """A tuple of records that prints as a table."""

    _text: str

    def __repr__(self) -> str:
        return self._text


def tabulate(
    title: str, rows: Iterable[Row], cells: Callable[[Row], Mapping[str, object]]
) -> Table[Row]:
    """`cells` gives a row's line, by the headings of the columns."""
    table = Table(rows)
    lines = [cells(row) for row in table]
    columns = [_align(name, [line[name] for line in lines]) for name in (lines or [{}])[0]]
    table._text = "\n".join([title, *("  ".join(x).rstrip() for x in zip(*columns, strict=True))])
    return table


def _align(heading: str, values: list[object]) -> list[str]:
    texts = [heading, *(f"{x:.1f}" if isinstance(x, float) else str(x) or "-" for x in values)]
    justify = str.ljust if isinstance(values[0], str) else str.rjust
    return [justify(text, max(map(len, texts))) for text in texts]
