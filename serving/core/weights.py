"""What a trainer in another process may do: sleep, wake, and reload the weights."""

from collections.abc import Awaitable
from http import HTTPStatus

from jax_engine import EngineDeadError, InvalidInputError, JaxEngineError, ModelError
from jax_engine.serving.core.failures import RequestError, invalid
from jax_engine.serving.core.folders import folder_within
from jax_engine.serving.core.service import RequestHandle


async def sleep(handle: RequestHandle, level: int) -> None:
    _weights_dir(handle)
    await _explained(handle.llm.sleep(level))


async def wake_up(handle: RequestHandle) -> None:
    _weights_dir(handle)
    await _explained(handle.llm.wake_up())


async def reload(handle: RequestHandle, path: str, mapping: str | None) -> None:
    folder = folder_within(_weights_dir(handle), path, "--weights-dir")
    await _explained(handle.llm.update_weights(folder, mapping=mapping))


def _weights_dir(handle: RequestHandle) -> str:
    if not handle.options.weights_dir:
        message = "sleeping, waking and reloading weights need --weights-dir"
        raise RequestError(HTTPStatus.NOT_FOUND, None, message)
    return handle.options.weights_dir


async def _explained(change: Awaitable[None]) -> None:
    try:
        await change
    except (ModelError, InvalidInputError) as error:
        raise invalid(str(error)) from None
    except EngineDeadError:
        raise
    except JaxEngineError as error:  # Weights are missing, or memory is.
        raise RequestError(HTTPStatus.PRECONDITION_FAILED, None, str(error)) from None
