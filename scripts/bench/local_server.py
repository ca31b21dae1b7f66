"""Runs `jax-engine serve` on free loopback ports, for the other scripts."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class LocalServer:
    http_port: int
    grpc_port: int
    # When it has exited:
    log: str = ""
    status: int | None = None


@contextlib.contextmanager
def local_server(model: str, *flags: str, **variables: str) -> Iterator[LocalServer]:
    command = [sys.executable, "-m", "jax_engine", "serve", model, "--port=0", "--grpc-port=0"]
    with tempfile.NamedTemporaryFile("w") as file:
        log, environment = Path(file.name), {**os.environ, **variables}
        with subprocess.Popen([*command, *flags], stderr=file, env=environment) as process:
            try:
                while "jax-engine: ready" not in log.read_text():
                    if process.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.2)
                server = LocalServer(*map(int, re.findall(r" on 127.0.0.1:(\d+)", log.read_text())))
                yield server
            finally:
                process.terminate()
        server.log, server.status = log.read_text(), process.returncode
