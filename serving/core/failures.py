"""Why a request gets no answer. Both protocols derive their codes from the HTTP status."""

import logging
from http import HTTPStatus

from jax_engine import EngineDeadError, InvalidInputError, PromptTooLongError

logger = logging.getLogger("jax_engine.serving")

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_LONGEST_MESSAGE = 600  # gRPC clients drop a status that is too long, and escapes triple it.


class RequestError(Exception):
    """An error for the client, with an HTTP status and OpenAI's `code` and `param`."""

    def __init__(
        self, status: HTTPStatus, code: str | None, message: str, param: str | None = None
    ) -> None:
        shown = message.encode(errors="backslashreplace")[:_LONGEST_MESSAGE]
        super().__init__(" ".join(shown.decode(errors="ignore").splitlines()))
        self.status, self.code, self.param = status, code, param


def invalid(message: str, param: str | None = None) -> RequestError:
    return RequestError(HTTPStatus.BAD_REQUEST, None, message, param)


def too_large(message: str) -> RequestError:
    return RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "request_too_large", message)


def unavailable(message: str) -> RequestError:
    return RequestError(HTTPStatus.SERVICE_UNAVAILABLE, "unavailable", message)


def explain(error: Exception, max_model_len: int) -> RequestError:
    match error:
        case RequestError():
            return error
        case PromptTooLongError():
            # LiteLLM and LangChain know it by OpenAI's words, and then trim or fall back.
            message = f"This model's maximum context length is {max_model_len} tokens: {error}"
            return RequestError(HTTPStatus.BAD_REQUEST, CONTEXT_LENGTH_EXCEEDED, message)
        case InvalidInputError():
            return invalid(str(error))
        case EngineDeadError():
            return unavailable(str(error))
        case RecursionError():
            return invalid("the request is nested too deeply")
    logger.error("jax-engine: a request failed", exc_info=error)
    return RequestError(HTTPStatus.INTERNAL_SERVER_ERROR, None, "internal error; see the log")
