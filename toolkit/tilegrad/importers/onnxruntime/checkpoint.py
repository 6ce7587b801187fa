"""Reads ONNX Runtime's training checkpoint, a FlatBuffer. Slot numbers follow its `ort_training_checkpoint.fbs`."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flatbuffers.table import Table

from tilegrad.errors import TilegradError
from tilegrad.importers.onnx.external import DataFile, ExternalData
from tilegrad.importers.onnx.files import read_bytes, require_file
from tilegrad.importers.onnx.source import Stored
from tilegrad.importers.onnx.weights import dtype_of
from tilegrad.ops.core.limits import MAX_RANK, require_sane_shape

MAX_CHECKPOINT_TENSORS = 100_000
MAX_CHECKPOINT_NAME_BYTES = 4096
_VERSION = 2  # the newest that we have seen
_DAMAGED = "the checkpoint is truncated or damaged. Copy it again, or remove it: costing needs no weights."


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Stored] = field(default_factory=dict)  # trainable and frozen
    moments: Mapping[tuple[str, str], Stored] = field(default_factory=dict)  # by parameter and `momentum0` or `1`
    steps_done: int = 0
    learning_rate: float | None = None


def read_checkpoint(path: Path) -> Checkpoint:
    require_file(path)
    data = read_bytes(path)
    if data[4:8] != b"ODTC":
        raise TilegradError(
            "this is not an ONNX Runtime checkpoint. Replace it, or remove it: costing needs no weights."
        )
    try:
        return _Reader(data, path).checkpoint()
    except (struct.error, TypeError, ValueError) as error:
        raise TilegradError(_DAMAGED) from error


class _Reader:
    """The library trusts the lengths in a file, so each is checked here against the file's size."""

    def __init__(self, data: bytes, path: Path) -> None:
        self._data, self._file, self._entries = data, DataFile.at(path), 0
        self._external, self._external_name = ExternalData(path), f"{path.name}.data"

    def checkpoint(self) -> Checkpoint:
        root = self._table_at(0)
        if (version := self._scalar(root, 0, "<i", 0)) > _VERSION:
            raise TilegradError(
                f"it has version {version} of ONNX Runtime's format, and this tilegrad reads up to {_VERSION}. "
                "Upgrade tilegrad, or remove it: costing needs no weights."
            )
        if (module_at := self._field(root, 1)) is None:
            raise TilegradError(_DAMAGED)
        module = self._table_at(module_at)
        is_nominal = self._scalar(module, 3, "?", False)  # names without values
        tensors = {} if is_nominal else dict(map(self._tensor, self._tables(module, 0) + self._tables(module, 1)))
        groups = self._tables(root, 2)
        if not groups:
            return Checkpoint(tensors)
        settings = {(self._scalar(group, 1, "<q", 0), self._scalar(group, 2, "<f", 0.0)) for group in groups}
        if len(settings) > 1:
            raise TilegradError("its optimizer groups differ in step or learning rate. Save it with one group.")
        steps_done, learning_rate = settings.pop()
        if steps_done < 0 or not 0 <= learning_rate < math.inf:
            raise TilegradError(f"it is at step {steps_done} with a learning rate of {learning_rate}, so {_DAMAGED}")
        moments = {
            (self._name(state), kind): moment
            for group in groups
            for state in self._tables(group, 3)
            for kind, moment in map(self._tensor, self._tables(state, 1))
        }
        return Checkpoint(tensors, moments, steps_done, learning_rate)

    def _tensor(self, table: Table) -> tuple[str, Stored]:
        name, (dims_at, rank) = self._name(table), self._vector(table, 2, 8)
        if rank > MAX_RANK:
            raise TilegradError(_DAMAGED)
        shape = struct.unpack_from(f"<{rank}q", self._data, dims_at)
        require_sane_shape(name, shape)
        dtype = dtype_of(self._scalar(table, 3, "<i", 0), name)
        if (external_at := self._scalar(table, 6, "<q", -1)) >= 0:
            return name, self._external.tensor(name, self._external_name, external_at, shape, dtype)
        start, size_bytes = self._vector(table, 4, 1)
        if size_bytes != math.prod(shape) * dtype.itemsize:
            raise TilegradError(f"'{name}', {dtype}{list(shape)}, has {size_bytes:,} B of data, so {_DAMAGED}")
        return name, self._file.tensor(name, start, shape, dtype)

    def _table_at(self, pointer_at: int) -> Table:
        return Table(self._data, pointer_at + struct.unpack_from("<I", self._data, pointer_at)[0])

    def _field(self, table: Table, slot: int) -> int | None:
        offset = table.Offset(4 + 2 * slot)
        return int(table.Pos + offset) if offset else None

    def _scalar(self, table: Table, slot: int, layout: str, default: Any) -> Any:
        position = self._field(table, slot)
        return default if position is None else struct.unpack_from(layout, self._data, position)[0]

    def _vector(self, table: Table, slot: int, item_bytes: int) -> tuple[int, int]:
        offset = table.Offset(4 + 2 * slot)
        start, length = (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)
        if start + length * item_bytes > len(self._data):
            raise TilegradError(_DAMAGED)
        return start, length

    def _tables(self, table: Table, slot: int) -> list[Table]:
        start, length = self._vector(table, slot, 4)
        self._entries += length
        if self._entries > MAX_CHECKPOINT_TENSORS:
            raise TilegradError(f"it passes the limit of {MAX_CHECKPOINT_TENSORS:,} tensors. Save a part of the model.")
        return [self._table_at(start + 4 * index) for index in range(length)]

    def _name(self, table: Table) -> str:
        start, length = self._vector(table, 0, 1)
        if length > MAX_CHECKPOINT_NAME_BYTES:
            raise TilegradError(
                f"a name has {length:,} B, past the limit of {MAX_CHECKPOINT_NAME_BYTES:,}, so {_DAMAGED}"
            )
        return self._data[start : start + length].decode()
