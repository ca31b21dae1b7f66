"""Safetensors files in a bucket, of which only the bytes that are needed are read."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders.containers.safetensors import read_header
from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.hub.bucket import Bucket

_LARGEST_HEADER = 100_000_000  # The format's limit.


class StreamedFile:
    """Whole rows go straight to memory.

    A slice of columns needs the rows that it crosses. Those are kept in a sparse local copy of the
    file, so that a host downloads them once for all its devices.
    """

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self._path = bucket.partial_path(name)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        bucket, size = self._bucket, self._bucket.size(self._name)
        self._path.touch()
        if size >= 8:
            length = int.from_bytes(bucket.read(self._name, 0, 8), "little")
            self._copy(0, min(8 + length, 8 + _LARGEST_HEADER, size))
        with self._path.open("r+b") as file:
            file.truncate(size)
        try:
            header = read_header(self._path)
        except ModelError as error:
            url = f"{bucket.url}/{self._name}"
            raise ModelError(str(error).replace(str(self._path), url)) from error
        for name, (local, offset) in header.items():
            is_copied = np.zeros(math.prod(local.shape[:-1]), bool)  # For each row.
            read = functools.partial(self._read, local, offset, is_copied)
            yield name, dataclasses.replace(local, read=read)

    def _read(
        self, local: Tensor, offset: int, is_copied: np.ndarray, index: tuple[slice, ...]
    ) -> np.ndarray:
        shape, item = [part.stop - part.start for part in index], np.dtype(local.dtype).itemsize
        if min(shape, default=1) <= 0:
            return np.asarray(local.read(index))
        strides = [math.prod(local.shape[axis + 1 :]) for axis in range(len(index))]
        first = sum(part.start * stride for part, stride in zip(index, strides, strict=True))
        last = sum((part.stop - 1) * stride for part, stride in zip(index, strides, strict=True))
        if last + 1 - first == math.prod(shape):
            data = self._bucket.read(self._name, offset + first * item, offset + (last + 1) * item)
            return np.frombuffer(data, local.dtype).reshape(shape)
        width = local.shape[-1]
        rows = is_copied[first // width : last // width + 1]
        if len(missing := first // width + np.flatnonzero(~rows)):
            start, stop = int(missing[0]), int(missing[-1]) + 1
            self._copy(offset + start * width * item, offset + stop * width * item)
            rows[:] = True
        return np.asarray(local.read(index))

    def _copy(self, start: int, stop: int) -> None:
        data = self._bucket.read(self._name, start, stop)
        try:
            with self._path.open("r+b") as file:
                file.seek(start)
                file.write(data)
        except OSError as error:
            raise ModelError(
                f"cannot write {self._path} ({error.strerror}): download_dir sets the folder"
            ) from error
