"""Arrays that are kept on disk and read as needed, so that memory does not grow with the dataset.

They lie in unnamed files in the cache directory, which vanish with the process, even a killed one.
"""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import IO, Self

import numpy as np

from earmark.io.files import get_cache_directory

FILE_BYTES = 2**30  # a file is shared until it is this large, as a process may hold only so many open
_shared_files: list[IO[bytes]] = []


@dataclass(frozen=True)
class DiskArray:
    """An array on disk. `array[a:b]` reads those rows."""

    file: IO[bytes]
    offset: int
    row_count: int
    row: np.ndarray  # one row's shape and type

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, rows: slice) -> np.ndarray:
        selection = self.slice_rows(rows)
        array = np.empty((selection.row_count, *self.row.shape), self.row.dtype)
        self.file.seek(selection.offset)
        self.file.readinto(array.reshape(-1))  # type: ignore[attr-defined]
        return array

    def slice_rows(self, rows: slice) -> Self:
        """Select rows without reading them."""
        indices = range(self.row_count)[rows]
        return replace(self, offset=self.offset + indices.start * self.row.nbytes, row_count=len(indices))


def write_disk_array(chunks: Iterable[np.ndarray]) -> DiskArray:
    """Write arrays end to end, one at a time. Their rows must agree in shape and type."""
    file = _shared_files.pop() if _shared_files else _create_temporary_file()
    offset = file.seek(0, os.SEEK_END)
    row_count = 0
    for chunk in chunks:  # making one may read from this very file
        file.seek(0, os.SEEK_END)
        file.write(np.ascontiguousarray(chunk).reshape(-1).data)
        row_count += len(chunk)
        row = np.empty(chunk.shape[1:], chunk.dtype)
    if file.seek(0, os.SEEK_END) < FILE_BYTES:
        _shared_files.append(file)
    return DiskArray(file, offset, row_count, row)


def release_memory() -> None:
    """Return freed memory to the system: large temporary arrays fragment glibc's heap."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _create_temporary_file() -> IO[bytes]:
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=get_cache_directory())
