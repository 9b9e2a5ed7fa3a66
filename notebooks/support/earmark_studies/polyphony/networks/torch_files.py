"""Reading published `torch.save` checkpoints without running code from them.

`torch.load(weights_only=True)` refuses the format from before PyTorch 1.6, and files that hold NumPy objects. This
reader takes both formats and imports nothing that a file names: it rebuilds containers and tensors, and replaces every
other object with an inert placeholder.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the tensors under a checkpoint's "model" key or, without that key, at its top level."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        try:
            contents = _read_zip_format(file) if is_zip else _read_legacy_format(file)
            state = contents.get("model", contents)
            return {key: value for key, value in state.items() if isinstance(value, Tensor)}
        except Exception as error:  # unpickling a damaged file can raise any exception
            raise ValueError(f"{path} is not an intact PyTorch checkpoint with a state dict ({error!r})") from None


def find_mismatched_key(
    saved: Mapping[str, Tensor], expected: Mapping[str, Tensor], keys: Collection[str]
) -> str | None:
    """Return the first of `keys` that `saved` lacks or holds in another shape than `expected`."""
    return next((key for key in keys if key not in saved or saved[key].shape != expected[key].shape), None)


class _Placeholder:
    """Accepts and discards whatever a pickle does to build an object."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


class _TensorUnpickler(pickle.Unpickler):
    """Allocates each storage in `storages`, for the caller to fill."""

    def __init__(self, file: IO[bytes], byte_limit: int = 0) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}
        self.remaining_bytes = byte_limit

    def find_class(self, module: str, name: str) -> Any:
        # Functions and classes are created for each lookup, as a pickle can set their attributes.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, stride, *_: torch.as_strided(storage, shape, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case (("torch" | "torch.cuda"), _) if name in STORAGE_DTYPES:
                return name
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, identifier: Any) -> Tensor:
        _, storage_type, key, _, element_count = identifier[:5]
        if key not in self.storages:
            dtype = STORAGE_DTYPES[storage_type]
            self.remaining_bytes -= element_count * dtype.itemsize
            if self.remaining_bytes < 0:
                raise EOFError("the tensors are larger than the file")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key]


def _read_legacy_format(file: IO[bytes]) -> Any:
    """Read five pickles (magic number, version, platform, contents, storage keys), then each storage."""
    if _TensorUnpickler(file).load() != LEGACY_MAGIC_NUMBER:
        raise ValueError("wrong magic number")
    for _ in ("version", "platform"):
        _TensorUnpickler(file).load()
    unpickler = _TensorUnpickler(file, Path(file.name).stat().st_size)
    contents = unpickler.load()
    for key in _TensorUnpickler(file).load():
        file.read(8)  # the element count, which the pickle also gives
        _fill_storage(unpickler.storages[key], file)
    return contents


def _read_zip_format(file: IO[bytes]) -> Any:
    """Read `data.pkl`, then each storage from `data/<key>`."""
    with zipfile.ZipFile(file) as archive:
        prefix = archive.namelist()[0].split("/")[0]
        unpickler = _TensorUnpickler(archive.open(f"{prefix}/data.pkl"), Path(file.name).stat().st_size)
        contents = unpickler.load()
        for key, storage in unpickler.storages.items():
            _fill_storage(storage, archive.open(f"{prefix}/data/{key}"))
    return contents


def _fill_storage(storage: Tensor, file: Any) -> None:
    if file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise EOFError("the file ends inside a tensor")
