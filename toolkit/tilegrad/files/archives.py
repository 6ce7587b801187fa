"""The container of results and checkpoints: a zip archive of `manifest.json` and arrays as bare little-endian bytes.

An array's type and shape come from the manifest, so reading one runs no code and depends on no library's version.
"""

from __future__ import annotations

import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilegrad.errors import TilegradError
from tilegrad.files.stored import DamagedError, Format, Model
from tilegrad.files.writing import checked_path, write_atomically

# We compress nothing, so this binds only an archive that another program has packed again.
MAX_EXPANSION = 20
_ALWAYS_UNPACKED_BYTES = 16 << 20
_MANIFEST = "manifest.json"
# What zipfile raises on bad bytes. RuntimeError stands for encryption and unknown features.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)


def write_archive(
    path: str | os.PathLike[str], kind: Format, manifest: Mapping[str, Any], arrays: Iterable[tuple[str, NDArray[Any]]]
) -> Path:
    """`arrays` are taken one at a time, so that no copy of them all is made."""

    def write(file: IO[bytes]) -> None:
        archive = zipfile.ZipFile(file, "w")
        try:
            # A bare ZipInfo has a fixed date, so equal contents give equal files.
            archive.writestr(zipfile.ZipInfo(_MANIFEST), kind.encoded(manifest))
            for name, array in arrays:
                archive.writestr(zipfile.ZipInfo(name), _little_endian(array.ravel()).view(np.uint8).data)
            archive.close()
        finally:
            archive.fp = None  # closing a half-written archive raises, which would hide an interrupt

    return write_atomically(path, write)


@contextmanager
def open_archive(path: str | os.PathLike[str], kind: Format) -> Iterator[Archive]:
    source = checked_path(path)
    try:
        if source.exists() and not source.is_file():  # a pipe would block
            raise TilegradError(f"Cannot read {source}: it is a folder or a device. Give what {kind.writer} wrote.")
        file = source.open("rb")
    except OSError as error:
        raise TilegradError(f"Cannot read {source}: {error.strerror}. Give what {kind.writer} wrote.") from None
    with file:
        yield Archive(file, source, kind)


class Archive:
    def __init__(self, file: IO[bytes], path: Path, kind: Format) -> None:
        self.path, self._kind = path, kind
        try:
            self._zip = zipfile.ZipFile(file)
        except _ZIP_ERRORS as error:
            raise self.damaged(str(error)) from None
        packed_bytes = os.fstat(file.fileno()).st_size
        unpacked_bytes = sum(member.file_size for member in self._zip.infolist())
        if unpacked_bytes > max(_ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed_bytes):
            raise TilegradError(
                f"{path} would unpack from {packed_bytes:,} B to {unpacked_bytes:,} B; the limit is {MAX_EXPANSION} "
                "times its size. If you trust it, zip it again without compression."
            )

    def manifest(self, model: type[Model]) -> Model:
        return self._kind.decoded(self._read(_MANIFEST), model, self.path)

    def array(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
        content, size_bytes = self._read(name), math.prod(shape) * np.dtype(dtype).itemsize
        if len(content) != size_bytes:
            raise self.damaged(f"{name} has {len(content):,} B, not {size_bytes:,}")
        if np.dtype(dtype) == np.bool_:  # NumPy takes any byte but 0 and 1 for neither
            return np.frombuffer(content, np.uint8).astype(np.bool_).reshape(shape)
        return _little_endian(np.frombuffer(content, dtype)).reshape(shape).copy()

    def damaged(self, fault: str) -> DamagedError:
        return self._kind.damaged(self.path, fault)

    def _read(self, name: str) -> bytes:
        try:
            member = self._zip.getinfo(name)
        except KeyError:
            raise self.damaged(f"it has no {name}") from None
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others are unpacked unbounded
            raise self.damaged(f"{name} is compressed by a method other than Deflate")
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size)  # with no size, all is unpacked, whatever the member declares
        except _ZIP_ERRORS as error:
            raise self.damaged(f"{name}: {str(error)[:200]}") from None


def _little_endian(array: NDArray[Any]) -> NDArray[Any]:
    """Its own inverse."""
    return array if np.little_endian else array.byteswap()
