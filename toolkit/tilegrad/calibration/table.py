"""Tables of figures as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable
from itertools import compress
from typing import TypeAlias

import pandas as pd

from tilegrad.errors import TilegradError
from tilegrad.files.paths import read_text
from tilegrad.files.schema import fold

Rows: TypeAlias = dict[int, list[str]]  # cells by line number

MAX_TABLE_ROWS = 100_000
MAX_TABLE_COLUMNS = 1_000
MAX_TABLE_CELLS = 2_000_000

_DELIMITERS = "\t;,"  # on a tie the comma loses, as it may be a decimal mark
_SNIFFED_LINES = 200
_QUOTED_OR_BRACKETED = re.compile(r'(?<![^\s;,])"[^"]*+"|\([^()\n]*+\)')
_TIME_UNIT = re.compile(r" ?[mu\u03bcn]?s$")
_OTHER_MARK = {",": ".", ".": ","}
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?\d{1,3}(?:[_' \u2019]\d{3})+(?:[.,]\d*)?")  # 1_000, 1 000 or 1'000
# A comment after the last cell. `GPU #1` and a column `# threads` are no comments, nor is anything in quotes.
_QUOTED_OR_COMMENT = re.compile(r'("[^"]*+")|(?<=[^,;\s]) ++# ++[^,;\s].*|(?<=\d)[ \t]++#[^\d,;\s].*')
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


def read_table(path: str | os.PathLike[str], is_read: Callable[[str], bool] = bool) -> pd.DataFrame:
    """Text cells under plain column names, indexed by line number. Numbers come back with a decimal point.

    Cells are parted by commas, semicolons or tabs. Blank rows, `#` comments and titles above the header are skipped.
    A column for whose name `is_read` is false stays as it is written, and has no say in the decimal mark.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "timings.csv")
    ...     _ = path.write_text("My timings\\nM; Time ms\\n64; 0,5\\n")
    ...     read_table(path).to_dict("index")
    {3: {'m': '64', 'time_ms': '0.5'}}
    """
    text = read_text(path).rstrip(f"{_DELIMITERS} \n")  # a spreadsheet may write all its empty rows
    check_table_size(path, rows=text.count("\n"), cells=max(map(text.count, _DELIMITERS)))
    delimiter, rows, header_line = _parted(text, path)
    header = rows[header_line]
    check_table_size(path, sum(line > header_line for line in rows), len(header))
    names = [column_name(cell) for cell in header]
    for position, name in enumerate(names):
        if name and name in names[:position]:
            raise TilegradError(f"{path}, line {header_line}: the column '{name}' appears twice. Rename or remove one.")

    # Files that were joined end to end repeat their titles and header.
    heading = {"|".join(cells).casefold() for line, cells in rows.items() if line <= header_line}
    rows = {line: cells for line, cells in rows.items() if "|".join(cells).casefold() not in heading}
    for line, cells in rows.items():
        if len(cells) > len(names):
            raise TilegradError(
                f"{path}, line {line}: {len(cells)} cells stand under a header of {len(names)}. "
                f"Name every column, and quote a cell that holds {delimiter!r}."
            )
    rows = _with_decimal_points(rows, list(map(is_read, names)), delimiter, path)
    padded = [cells + [""] * (len(names) - len(cells)) for cells in rows.values()]
    columns = [name or f"unnamed_{position + 1}" for position, name in enumerate(names)]
    return pd.DataFrame(padded, index=pd.Index(list(rows), name="line", dtype="int64"), columns=columns, dtype=str)


def _parted(text: str, path: object) -> tuple[str, Rows, int]:
    """The delimiter, the rows that it makes, and the header's line."""
    if re.match(r'\s*(?:\[\s*)?\{\s*"', text):
        raise TilegradError(f"{path} is JSON, not a table. Save it as CSV, or pass `pandas.read_json` of it.")
    # NumPy's savetxt writes the header as a comment above the figures.
    above = re.match(r"(?:[ \t]*+(?:#.*+)?\n)*+", text)
    marks = [found.end() for found in re.finditer(r"(?m)^[ \t]*#(?=.*[\t;,])", above[0] if above else "")]
    for attempt in [text, *(text[: end - 1] + text[end:] for end in marks[-1:])]:
        uncommented = re.sub(r"(?m)^[ \t]*\"?#.*$", "", attempt)
        uncommented = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", uncommented)
        if delimiter := _delimiter(uncommented):
            rows = _split(uncommented, delimiter, path)
            if (line := _header_line(rows)) is not None and len(rows[line]) > 1:
                return delimiter, rows, line
    raise TilegradError(
        f"{path} has no header. Put column names above the figures, and part cells by commas, semicolons or tabs."
    )


def _delimiter(text: str) -> str | None:
    """Sniffed from the row of words that best suits the figures, since titles, notes and decimal commas mislead."""
    top = "\n".join(re.findall(r"(?m)^.*[^\s;,].*$", text)[:_SNIFFED_LINES])
    top = _QUOTED_OR_BRACKETED.sub(lambda found: re.sub(r"[\t;,\n]", ".", found[0]).strip('"'), top)
    lines = re.sub(r"(?<=[,;])[ \t]+", "", top).split("\n")  # these tabs only align the columns
    figures = [line for line in lines if _has_figure([cell.strip() for cell in re.split(f"[{_DELIMITERS}]", line)])]
    sniffer, candidates = csv.Sniffer(), []
    for position, line in enumerate(lines):
        sniffer.preferred = sorted(_DELIMITERS, key=line.count, reverse=True)
        if line not in figures and sniffer.preferred[0] in line.strip():
            delimiter = sniffer.sniff(line.strip().replace("'", "").replace('"', ""), _DELIMITERS).delimiter
            names, cells = _width(line, delimiter), max((_width(row, delimiter) for row in figures), default=0)
            candidates.append((min(names, cells), -abs(names - cells) if cells else names, position, delimiter))
    return max(candidates)[-1] if candidates else None


def _width(line: str, delimiter: str) -> int:
    """A cell that holds a tab or a semicolon is more likely several."""
    return sum(1 for cell in line.split(delimiter) if cell.strip() and not re.search(r"[\t;]", cell.strip()))


def _split(text: str, delimiter: str, path: object) -> Rows:
    """The rows that hold something, without the empty cells at their ends."""
    # The reader takes an open quote to the end without a word. It then swallows the empty row added here.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    rows, line, open_quote_line = {}, 1, None
    try:
        for written in reader:
            cells = [_ungrouped(unicodedata.normalize("NFKC", cell).strip()) for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[line] = cells
            open_quote_line, line = line if written else None, reader.line_num + 1
    except csv.Error as error:
        raise TilegradError(f"{path}, line {line}: {error}. Look for a quote that is not closed.") from None
    if open_quote_line:
        raise TilegradError(f"{path}, line {open_quote_line}: a quote is not closed. Close it or remove it.")
    return rows


def _ungrouped(cell: str) -> str:
    return re.sub(r"[^-+\d.,]", "", cell) if _GROUPED.fullmatch(cell) else cell


def _has_figure(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))


def _header_line(rows: Rows) -> int | None:
    """The fullest row of words above the figures; of equals the last, as titles come first."""
    header, most = None, 0
    for line, cells in rows.items():
        filled = sum(map(bool, cells))
        if not _has_figure(cells):
            if filled >= most:
                header, most = line, filled
        elif most > 1 and (filled > 2 or _NUMBER.fullmatch(cells[0])):  # "Batch, 8" may still be a title
            break
    return header


def _readings(cell: str) -> dict[str, str]:
    """The plain number that a cell spells, for each decimal mark under which it spells one."""
    number = _TIME_UNIT.sub("", cell)
    if not _NUMBER.fullmatch(number):
        return {}
    marks = [mark for mark, pattern in _WITH_DECIMAL_MARK.items() if pattern.fullmatch(number)]
    return {mark: cell.replace(_OTHER_MARK[mark], "").replace(mark, ".") for mark in marks}


def _with_decimal_points(rows: Rows, are_read: list[bool], delimiter: str, path: object) -> Rows:
    """`1,024` has two readings. The table's other numbers settle which is meant, or it is refused."""
    readings = {cell: _readings(cell) for cells in rows.values() for cell in compress(cells, are_read)}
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

    return {
        line: [plain(cell, line) if is_read else cell for cell, is_read in zip(cells, are_read, strict=False)]
        for line, cells in rows.items()
    }
