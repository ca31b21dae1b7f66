"""`jax-engine serve`."""

import argparse
import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
import traceback
from typing import NoReturn

import jax_engine
from jax_engine.serving.cli import exits, flags
from jax_engine.serving.core.options import ServerOptions


def run(arguments: argparse.Namespace) -> None:
    options = ServerOptions(**flags.server_options(arguments))
    engine_options = flags.engine_options(arguments)
    # A wrong option is refused before any port is open.
    peers = jax_engine.EngineOptions.from_keywords(**engine_options).peers()
    with exits.needing_serve_extra():
        from jax_engine.serving.core.service import Service
        from jax_engine.serving.lifecycle import FollowerServer, Server

    model, timeout = arguments.model, options.step_timeout
    server: Server | FollowerServer
    if peers.process_id == 0:
        service = Service(model, options, engine_options.get("tokenizer"))
        server = Server(
            service, lambda: jax_engine.AsyncLLM(model, step_timeout=timeout, **engine_options)
        )
    else:
        server = FollowerServer(options, lambda: jax_engine.LLM(model, **engine_options))

    logger = logging.getLogger("jax_engine")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _tune_process()
    loop = asyncio.new_event_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, server.stop)
    try:
        if not loop.run_until_complete(server.run()):
            _exit_at_once(0)
    except jax_engine.JaxEngineError as error:
        _exit_at_once(exits.report(error))
    except Exception:
        traceback.print_exc()
        _exit_at_once(1)
    if isinstance(server, Server):
        service.llm.close()


def _tune_process() -> None:
    # Behind a busy thread, the engine's thread waits this long for the GIL several times a step.
    sys.setswitchinterval(0.0005)
    # Connections must not use up the file descriptors before their timeouts close them.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _exit_at_once(status: int) -> NoReturn:
    """A thread is still loading, or is stuck in a step, and an ordinary exit would wait for it."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
