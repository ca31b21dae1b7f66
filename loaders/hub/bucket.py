"""A model's folder in Google Cloud Storage, read through obstore."""

import contextlib
import functools
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_engine.errors import ModelError, first_line

SCHEME = "gs://"
_PARTIAL = ".partial"  # The dot keeps it out of the model's files.


class Bucket:
    """The objects under a URL, as they were when they were first listed."""

    def __init__(self, url: str, scratch: str | None) -> None:
        try:
            from obstore.store import GCSStore
        except ImportError:
            raise ModelError(f"{url} needs `pip install 'jax-engine[gcs]'`") from None
        self.url, self._scratch = url.rstrip("/"), scratch
        name, _, prefix = self.url.removeprefix(SCHEME).partition("/")
        with self._explained():
            self._store = GCSStore(name, prefix=prefix or None)

    @functools.cached_property
    def objects(self) -> dict[str, Any]:
        with self._explained():
            found = {each["path"]: each for batch in self._store.list() for each in batch}
        if not found:
            raise ModelError(f"there is nothing under {self.url}")
        return found

    def read(self, name: str, start: int, stop: int) -> memoryview:
        options: Any = {"range": (start, stop), "if_match": self._find(name)["e_tag"]}
        with self._explained(name):
            return memoryview(self._store.get(name, options=options).bytes())

    def size(self, name: str) -> int:
        return int(self._find(name)["size"])

    def download(self, name: str) -> None:
        options: Any = {"if_match": self._find(name)["e_tag"]}
        with self._explained(name):
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(self._store.get(name, options=options))

    @functools.cached_property
    def folder(self) -> Path:
        """For whole files. It is removed with this object."""
        with self._explained():
            if self._scratch:
                Path(self._scratch).mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="jax-engine-", dir=self._scratch)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def partial_path(self, name: str) -> Path:
        (path := self.folder / _PARTIAL / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def remove_partial_files(self) -> None:
        shutil.rmtree(self.folder / _PARTIAL, ignore_errors=True)

    def _find(self, name: str) -> Any:
        if name not in self.objects:
            raise ModelError(f"{self.url}/{name} is missing")
        return self.objects[name]

    @contextlib.contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        from obstore.exceptions import BaseError, PreconditionError

        try:
            yield
        except PreconditionError as error:
            raise ModelError(f"{self.url}/{name} changed while the model was loading") from error
        except (BaseError, OSError, ValueError) as error:
            raise ModelError(f"cannot read {self.url}/{name}: {first_line(error)}") from error
