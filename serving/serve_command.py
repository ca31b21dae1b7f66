"""`jax-engine serve`."""

import argparse
import asyncio
import logging
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

import jax_engine
from jax_engine.serving import exits, flags
from jax_engine.serving.server.options import ServerOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_server_flags(parser)


def run(arguments: argparse.Namespace) -> NoReturn:
    options = ServerOptions(**flags.server_options(arguments))
    engine_options = flags.engine_options(arguments)
    jax_engine.EngineOptions.from_keywords(**engine_options)  # Refuses before any port is open.
    logger = logging.getLogger("jax_engine")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    status = 0
    try:
        asyncio.new_event_loop().run_until_complete(
            _serve(arguments.model, options, engine_options)
        )
    except jax_engine.JaxEngineError as error:
        status = exits.report(error)
    except Exception:
        traceback.print_exc()
        status = 1
    # A thread may still be loading, or be stuck in a step, and an ordinary exit would wait for it.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


async def _serve(model: str, options: ServerOptions, engine_options: dict[str, Any]) -> None:
    with exits.needing_serve_extra():
        from jax_engine.serving.server.lifecycle import Server
        from jax_engine.serving.server.service import Service

    def load() -> "jax_engine.AsyncLLM":
        return jax_engine.AsyncLLM(model, step_timeout=options.step_timeout, **engine_options)

    server = Server(Service(model, options, engine_options.get("tokenizer")), load)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    await server.run()
