"""Reads a state dict that `torch.save` wrote, as NumPy arrays. This module does not import torch.

The file is a zip archive with one record for each storage, and a pickle that describes tensors as views of those.
"""

import pickle
import zipfile
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

PICKLE_RECORD_NAME = "data.pkl"
DTYPE_BY_STORAGE_CLASS = {"HalfStorage": "<f2", "FloatStorage": "<f4", "DoubleStorage": "<f8", "LongStorage": "<i8"}


class _TensorView(NamedTuple):
    """`offset` and `strides` count elements."""

    dtype: str
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_array(self, storage: bytes) -> np.ndarray:
        """Return a contiguous copy. NumPy raises ValueError if the view exceeds `storage`."""
        size = np.dtype(self.dtype).itemsize
        strides = tuple(stride * size for stride in self.strides)
        return np.ndarray(self.shape, self.dtype, storage, self.offset * size, strides).copy()


class _StateDictUnpickler(pickle.Unpickler):
    """Resolves only the globals of a plain state dict, and imports none, so that a file cannot execute code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _TensorView(
                storage[0], storage[1], offset, shape, strides
            )
        if module == "torch" and name in DTYPE_BY_STORAGE_CLASS:
            return DTYPE_BY_STORAGE_CLASS[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a state dict")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, dtype, storage_key, *_ = pid
        return dtype, storage_key


def read_state_dict(path: Path, key_prefix: str) -> dict[str, np.ndarray]:
    """Return the tensors whose keys start with `key_prefix`, keyed without it.

    Raises:
        ValueError: The file is corrupt, or is not a flat dictionary of tensors.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
            read_storage = cache(lambda storage_key: (root / "data" / storage_key).read_bytes())
            with (root / PICKLE_RECORD_NAME).open("rb") as file:
                views = _load_views(file)
            return {
                key.removeprefix(key_prefix): view.to_array(read_storage(view.storage_key))
                for key, view in views.items()
                if key.startswith(key_prefix)
            }
    except (EOFError, IndexError, TypeError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a state dict: {error}") from error


def _load_views(file: IO[bytes]) -> dict[str, _TensorView]:
    views = _StateDictUnpickler(file).load()
    if not isinstance(views, dict) or not all(isinstance(view, _TensorView) for view in views.values()):
        raise TypeError("it is not a flat dictionary of tensors")
    return views
