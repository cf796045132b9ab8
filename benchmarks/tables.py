"""Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable, Sequence


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(heading), *([str(cell) for cell in row] for row in rows)]
    widths = [max(1, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"
