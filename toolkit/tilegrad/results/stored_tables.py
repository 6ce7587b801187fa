"""A table in an archive: an array a column. Text is stored as positions in a list of the distinct values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, get_args

import numpy as np
import pandas as pd

from tilegrad.errors import TilegradError
from tilegrad.files.storage import Archive, Record, StoredWhole
from tilegrad.graph import Array

# A few bytes can repeat a long name in every row.
MAX_TEXT_CHARACTERS = 500_000_000

_Stored = Literal["int8", "int16", "int32", "int64", "float64", "bool"]
_INTEGERS: tuple[_Stored, ...] = get_args(_Stored)[:4]


class StoredColumn(Record):
    """Integers of any stored width are read as int64."""

    dtype: _Stored
    texts: list[str] | None = None  # with these, the integers are positions in them, or -1 for null


class StoredTable(Record):
    rows: StoredWhole
    columns: dict[str, StoredColumn]


def packed(tables: Mapping[str, pd.DataFrame]) -> tuple[dict[str, StoredTable], dict[str, Array]]:
    """The tables' descriptions for the manifest, and their arrays by member."""
    described, arrays = {}, {}
    for name, table in tables.items():
        if not table.columns.is_unique or not all(isinstance(column, str) for column in table.columns):
            raise TilegradError(f"The columns of {name} cannot be saved. Give each a name of its own, as text.")
        columns = {}
        for number, (column, values) in enumerate(table.items()):
            array, texts = _encoded(values, f"{name}.{column}")
            arrays[f"{name}/{number}"] = array
            columns[str(column)] = StoredColumn.model_validate({"dtype": array.dtype.name, "texts": texts})
        described[name] = StoredTable(rows=len(table), columns=columns)
    _require_bounded_text("The result", _columns(described), arrays)
    return described, arrays


def unpacked(archive: Archive, described: Mapping[str, StoredTable]) -> dict[str, pd.DataFrame]:
    columns, arrays = _columns(described), {}
    for member, (table, name, column) in columns.items():
        arrays[member] = array = archive.array(member, column.dtype, (described[table].rows,))
        if column.texts is not None and (
            column.dtype not in _INTEGERS or ((array < -1) | (array >= len(column.texts))).any()
        ):
            raise archive.damaged(f"{table}.{name} refers to text that is not listed")
    _require_bounded_text(str(archive.path), columns, arrays)
    series: dict[str, dict[str, pd.Series]] = {table: {} for table in described}
    for member, (table, name, column) in columns.items():
        series[table][name] = _decoded(arrays.pop(member), column.texts)
    return {table: pd.DataFrame(each) for table, each in series.items()}


def _columns(described: Mapping[str, StoredTable]) -> dict[str, tuple[str, str, StoredColumn]]:
    """Each member's table, name and description."""
    return {
        f"{table}/{number}": (table, *column)
        for table, stored in described.items()
        for number, column in enumerate(stored.columns.items())
    }


def _require_bounded_text(
    owner: str, columns: Mapping[str, tuple[str, str, StoredColumn]], arrays: Mapping[str, Array]
) -> None:
    count = sum(
        int(np.array([*map(len, column.texts), 0], np.int64)[arrays[member]].sum())
        for member, (_, _, column) in columns.items()
        if column.texts is not None
    )
    if count > MAX_TEXT_CHARACTERS:
        raise TilegradError(
            f"{owner} has {count:,} characters of text in its tables; the limit for a saved result is "
            f"{MAX_TEXT_CHARACTERS:,}. Shorten the model's names, or use Result.save_tables."
        )


def _decoded(array: Array, texts: list[str] | None) -> pd.Series:
    values = array.astype(np.int64) if array.dtype.kind == "i" else array
    return pd.Series(values) if texts is None else pd.Series(texts, dtype="str").reindex(values).reset_index(drop=True)


def _encoded(values: pd.Series, label: str) -> tuple[Array, list[str] | None]:
    if pd.api.types.infer_dtype(values, skipna=True) in ("string", "empty") and values.dtype.kind not in "biuf":
        positions, texts = pd.factorize(values)
        return _narrowed(positions), [text.encode(errors="replace").decode() for text in texts]
    array = values.to_numpy()
    if array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64):
        return _narrowed(array), None
    if array.dtype.kind not in "bf":
        raise TilegradError(f"{label} holds {values.dtype}, which cannot be saved. Make it numbers, bools or text.")
    return array.astype(np.float64) if array.dtype.kind == "f" else array, None


def _narrowed(integers: Array) -> Array:
    low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
    return integers.astype(next(each for each in _INTEGERS if np.iinfo(each).min <= low and high <= np.iinfo(each).max))
