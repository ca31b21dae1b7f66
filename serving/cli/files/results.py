"""The file of results, which is also the record of what is done."""

import contextlib
import fcntl
import json
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jax_engine import InvalidInputError, JaxEngineError

_START = b'{"line": '


class ResultFile:
    """The JSONL output, from which an interrupted run resumes."""

    def __init__(self, file: BinaryIO, name: str, settings: str) -> None:
        self.done: set[str] = set()  # The keys of the results that it has.
        self._file, self._name, self._settings = file, name, settings
        self._models: set[str] = set()  # The digests in those results.
        self._model: dict[str, str] = {}

    def set_model(self, model: str) -> None:
        """Refuses to mix results of different models. `model` is a digest of the model's files."""
        if self._models - {model}:
            raise InvalidInputError(
                f"{self._name} has results of another model, as the files under this name have "
                "changed since: bring the old ones back to resume, or name another --output"
            )
        self._model = {"model": model}

    def write(self, line: int, key: str, fields: dict[str, Any]) -> None:
        record = {"line": line, **fields, "key": key, "settings": self._settings, **self._model}
        # A lone surrogate, which a JSON escape can spell, goes back to that escape.
        unwritten = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise JaxEngineError(f"cannot write {self._name}: {error.strerror}") from None

    def resume(self) -> None:
        """Reads the results of earlier runs. It removes only a last one that was cut off."""
        with os.fdopen(os.dup(self._file.fileno()), "rb") as earlier:
            earlier.seek(end := 0)
            last = b"\n"
            for number, text in enumerate(earlier, 1):
                if not self._read_record(text, number):
                    self._file.truncate(end)
                    break
                end, last = end + len(text), text
        if not last.endswith(b"\n"):
            self._file.write(b"\n")

    def _read_record(self, text: bytes, number: int) -> bool:
        """Returns False if the record was cut off."""
        if not text.strip():
            return True
        try:
            record = json.loads(text)
            key, settings = str(record["key"]), record["settings"]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            is_cut = isinstance(error, ValueError) and not text.endswith(b"\n")
            if is_cut and _START.startswith(text[: len(_START)]):
                return False
            raise InvalidInputError(
                f"line {number} of {self._name} is not a result: name another --output"
            ) from None
        if settings != self._settings:
            raise InvalidInputError(
                f"{self._name} has results of another model or other flags: give the same ones to "
                "resume, or name another --output"
            )
        self.done.add(key)
        if "model" in record:  # The first release wrote none.
            self._models.add(str(record["model"]))
        return True


@contextlib.contextmanager
def open_results(name: str | None, settings: str) -> Iterator[ResultFile]:
    """`settings` is a digest of what the results depend on, apart from the input lines."""
    if name in (None, "-"):
        yield ResultFile(sys.stdout.buffer, "standard output", settings)
        return
    try:
        file = Path(str(name)).expanduser().open("a+b", buffering=0)
    except OSError as error:
        raise InvalidInputError(f"cannot write {name}: {error.strerror}") from None
    with file:
        results = ResultFile(file, str(name), settings)
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidInputError(f"another process is writing {name}") from None
            except OSError:  # A mounted bucket or drive may have no locks.
                pass
            results.resume()
        yield results
