"""Builds the grammars of callers who do not trust each other.

A thread can be neither stopped nor held to an amount of memory. So a worker process builds each
grammar first, and only one that stays within its limits is built again here.
"""

import asyncio
import contextlib
import functools
import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from jax_engine.errors import JaxEngineError
from jax_engine.requests.grammar import worker as grammar_worker
from jax_engine.requests.grammar.compiler import Grammar, GrammarCompiler
from jax_engine.utils.threads import background_threads

_WORKERS = 2
_POLL_SECONDS = 0.05
_LIMIT_ERRORS = {
    -signal.SIGPROF: f"it takes more than {grammar_worker.CPU_SECONDS} seconds to build",
    -signal.SIGABRT: f"it takes more than {grammar_worker.MEMORY_BYTES >> 20} MiB to build",
    -signal.SIGSEGV: "its rules or references are nested too deeply",
}


class GrammarBuilder:
    """Builds grammars off the event loop, each after a trial in a worker process."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._threads = background_threads(_WORKERS, "grammars", niceness=10)
        self._workers = [_Worker(compiler) for _ in range(_WORKERS)]
        # The last that was used comes first, so the others start only under load.
        self._idle = queue.LifoQueue[_Worker]()
        for worker in self._workers:
            self._idle.put(worker)
        self._is_closed = False

    async def build(self, grammar: Grammar) -> None:
        """Cancelling it stops the work."""
        if not grammar.is_built:
            is_unwanted = threading.Event()
            try:
                await asyncio.wrap_future(self._threads.submit(self._build, grammar, is_unwanted))
            finally:
                is_unwanted.set()

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()

    def _build(self, grammar: Grammar, is_unwanted: threading.Event) -> None:
        def check_wanted() -> None:
            if is_unwanted.is_set():
                raise CancelledError
            if self._is_closed:
                raise JaxEngineError("this AsyncLLM is closed")

        worker = self._idle.get()
        try:
            self._compiler.build(grammar, functools.partial(worker.try_out, check_wanted))
        finally:
            self._idle.put(worker)


class _Worker:
    """A worker process. It starts on demand, and again after a grammar has killed it."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._process: Any = None

    def try_out(self, check_wanted: Callable[[], None], source: str) -> str:
        check_wanted()
        try:
            reply = self._exchange(source, check_wanted)
        except BaseException:
            self.stop()
            raise
        if not reply.endswith("\n"):
            status = self._process.wait()
            self.stop()
            if status not in _LIMIT_ERRORS:
                raise JaxEngineError(f"the process that builds grammars ended with status {status}")
            raise ValueError(_LIMIT_ERRORS[status])
        if "error" in (result := json.loads(reply)):
            raise ValueError(result["error"])
        return result["grammar"]

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None

    def _exchange(self, source: str, check_wanted: Callable[[], None]) -> str:
        lines = [source]
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_worker.__name__],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,  # Ctrl-C is for the server, which then drains.
            )
            compiler = self._compiler
            lines.insert(0, json.dumps([compiler.tokenizer_arguments, compiler.special_tokens]))
        with contextlib.suppress(BrokenPipeError):  # Its status tells why.
            print(*lines, sep="\n", file=self._process.stdin, flush=True)
        replies = select.poll()
        replies.register(self._process.stdout, select.POLLIN)
        while not replies.poll(1000 * _POLL_SECONDS):
            check_wanted()
        return self._process.stdout.readline()
