"""Tables of figures as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import os
import re
import unicodedata
from typing import TypeAlias

import pandas as pd

from tilegrad.errors import TilegradError
from tilegrad.files.names import fold
from tilegrad.files.text import read_text

Rows: TypeAlias = dict[int, list[str]]  # cells by line number

MAX_TABLE_ROWS = 100_000
MAX_TABLE_COLUMNS = 1_000
MAX_TABLE_CELLS = 2_000_000

_DELIMITERS = "\t;,"  # on a tie the comma loses, as it may be a decimal mark
_OTHER_MARK = {",": ".", ".": ","}
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?\d{1,3}(?:[_' \u2019]\d{3})+(?:[.,]\d*)?")  # 1_000, 1 000 or 1'000
_WITH_DECIMAL_MARK = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, other in _OTHER_MARK.items()
}


def column_name(header: object) -> str:
    """
    >>> column_name("Latency (\u00b5s)")
    'latency_us'
    """
    return re.sub(r"[_/()\[\]]+", "_", fold(header)).strip("_").replace("\u03bc", "u")


def check_table_size(name: object, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    for count, limit, kind in (
        (rows, MAX_TABLE_ROWS, "rows"),
        (columns, MAX_TABLE_COLUMNS, "columns"),
        (max(cells, rows * columns), MAX_TABLE_CELLS, "cells"),
    ):
        if count > limit:
            raise TilegradError(f"{name} has {count:,} {kind}, over the limit of {limit:,}. Use a part of it.")


def read_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Text cells under plain column names, indexed by line number. Numbers come back with a decimal point.

    Cells are parted by commas, semicolons or tabs. Blank rows, `#` comments and titles above the header are skipped.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "timings.csv")
    ...     _ = path.write_text("My timings\\nM; Time ms\\n64; 0,5\\n")
    ...     read_table(path).to_dict("index")
    {3: {'m': '64', 'time_ms': '0.5'}}
    """
    text = read_text(path).rstrip(f"{_DELIMITERS} \n")  # a spreadsheet may write all its empty rows
    check_table_size(path, rows=text.count("\n"), cells=max(map(text.count, _DELIMITERS)))
    splits = {delimiter: _split(text, delimiter, path) for delimiter in _DELIMITERS}
    delimiter = max(splits, key=lambda delimiter: _rows_that_fit(splits[delimiter]))
    header_line = _header_line(splits[delimiter])
    if header_line is None:
        raise TilegradError(f"{path} has no header. Put a line of column names above the figures.")
    check_table_size(path, sum(line > header_line for line in splits[delimiter]), len(splits[delimiter][header_line]))
    names = [column_name(cell) for cell in splits[delimiter][header_line]]
    for position, name in enumerate(names):
        if name and name in names[:position]:
            raise TilegradError(f"{path}, line {header_line}: the column '{name}' appears twice. Rename or remove one.")

    rows = {line: cells for line, cells in splits[delimiter].items() if line > header_line}
    for line, cells in rows.items():
        if len(cells) > len(names):
            raise TilegradError(
                f"{path}, line {line}: {len(cells)} cells stand under a header of {len(names)}. "
                f"Name every column, and quote a cell that holds {delimiter!r}."
            )
    rows = _with_decimal_points(rows, delimiter, path)
    padded = [cells + [""] * (len(names) - len(cells)) for cells in rows.values()]
    columns = [name or f"unnamed_{position + 1}" for position, name in enumerate(names)]
    return pd.DataFrame(padded, index=pd.Index(list(rows), name="line", dtype="int64"), columns=columns, dtype=str)


def _split(text: str, delimiter: str, path: object) -> Rows:
    """The rows that hold something, without the empty cells at their ends."""
    uncommented = re.sub(r"(?m)^[ \t]*\"?#.*$", "", text)
    reader = csv.reader(io.StringIO(uncommented), delimiter=delimiter, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for written in reader:
            cells = [_ungrouped(unicodedata.normalize("NFKC", cell).strip()) for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TilegradError(f"{path}, line {line}: {error}. Look for a quote that is not closed.") from None
    return rows


def _ungrouped(cell: str) -> str:
    return re.sub(r"[^-+\d.,]", "", cell) if _GROUPED.fullmatch(cell) else cell


def _header_line(rows: Rows) -> int | None:
    """The fullest row of words above the figures; of equals the last, as titles come first."""
    header, most = None, 0
    for line, cells in rows.items():
        filled = sum(map(bool, cells))
        if not any(_NUMBER.fullmatch(cell) for cell in cells):
            if filled >= most:
                header, most = line, filled
        elif most > 1 and (filled > 2 or _NUMBER.fullmatch(cells[0])):  # "Batch, 8" may still be a title
            break
    return header


def _rows_that_fit(rows: Rows) -> tuple[bool, int, int]:
    """How well a delimiter explains the text: whether it parts the header, and the rows that hold a figure."""
    header = _header_line(rows)
    width = 0 if header is None else len(rows[header])
    figures = [cells for cells in rows.values() if len(cells) > 1 and any(map(_NUMBER.fullmatch, cells))]
    return (True, sum(len(cells) <= width for cells in figures), len(figures)) if width > 1 else (False, 0, 0)


def _readings(cell: str) -> dict[str, str]:
    """The plain number that a cell spells, for each decimal mark under which it spells one."""
    if not _NUMBER.fullmatch(cell):
        return {}
    marks = [mark for mark, pattern in _WITH_DECIMAL_MARK.items() if pattern.fullmatch(cell)]
    return {mark: cell.replace(_OTHER_MARK[mark], "").replace(mark, ".") for mark in marks}


def _with_decimal_points(rows: Rows, delimiter: str, path: object) -> Rows:
    """`1,024` has two readings. The table's other numbers settle which is meant, or it is refused."""
    readings = {cell: _readings(cell) for cells in rows.values() for cell in cells}
    proven = {mark for found in readings.values() if len(found) == 1 for mark in found}

    def plain(cell: str, line: int) -> str:
        found = readings[cell]
        if len(set(found.values())) < 2:
            return next(iter(found.values()), cell)
        if len(proven) == 1:
            return found[min(proven)]
        if not proven and "." in cell and delimiter != ";":  # semicolons suggest a land of decimal commas
            return cell
        raise TilegradError(
            f"{path}, line {line}: '{cell}' may mean {found['.']} or {found[',']}. "
            "Write numbers with one decimal mark throughout and no thousands separator."
        )

    return {line: [plain(cell, line) for cell in cells] for line, cells in rows.items()}
