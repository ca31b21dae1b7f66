"""What every HTTP request passes through before its route."""

import asyncio
import contextlib
import re
import uuid
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax_engine.serving.core.failures import RequestError, too_large
from jax_engine.serving.core.service import RequestHandle, Service
from jax_engine.serving.http.encoding import error_response

OPEN_PATHS = ("/health", "/ping", "/metrics")
_REQUEST_ID = re.compile(r"[!-~]{1,256}")
_PIECE_BYTES = 2**16
_JSON = "application/json"


class _ClientGoneError(Exception):
    """The client disconnected, or stopped reading."""


class AdmissionMiddleware:
    """Checks the API key, the body's size and the timeouts, and cancels on a disconnect."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._timeout = service.options.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered, headers = False, Headers(scope=scope)
        request_id = headers.get("x-request-id", "")
        request_id = request_id if _REQUEST_ID.fullmatch(request_id) else uuid.uuid4().hex

        async def answer(message: Message) -> None:
            nonlocal has_answered
            if not has_answered:  # The second name is Anthropic's.
                ids = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                has_answered, message = True, {**message, "headers": [*message["headers"], *ids]}
            await self._send(send, message)

        try:
            if scope["path"] in OPEN_PATHS:
                await self._app(scope, receive, answer)  # It reads no body.
                return
            tenant = self._service.authenticate(headers)
            if scope["method"] == "POST":
                await self._post(scope, receive, answer, tenant, request_id)
            else:
                await self._app({**scope, "tenant": tenant}, receive, answer)
        except _ClientGoneError:
            pass
        except Exception as error:
            failure = self._service.report(error)
            if not has_answered:
                with contextlib.suppress(_ClientGoneError):
                    await error_response(failure, scope["path"])(scope, receive, answer)

    async def _post(
        self, scope: Scope, receive: Receive, send: Send, tenant: int, request_id: str
    ) -> None:
        """Runs the route until it is done or the client has left, whichever is first."""
        headers = Headers(scope=scope)
        self._check_size(int(headers.get("content-length", 0)))
        with self._service.admit(tenant) as handle:
            handle.log_id = request_id
            inbox: asyncio.Queue[Message] = asyncio.Queue()
            body = await self._read_body(receive, handle)
            inbox.put_nowait({"type": "http.request", "body": body})
            # A web page can post any other type to this machine without the browser's check.
            is_json = headers.get("content-type", "").split(";")[0].strip().lower() == _JSON
            if not is_json and (body or "origin" in headers):
                status = HTTPStatus.UNSUPPORTED_MEDIA_TYPE
                raise RequestError(status, None, "send `Content-Type: application/json`")
            route = asyncio.ensure_future(self._app({**scope, "handle": handle}, inbox.get, send))
            disconnect = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                route.cancel()
                disconnect.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await route

    async def _read_body(self, receive: Receive, handle: RequestHandle) -> bytes:
        body, has_more = bytearray(), True
        try:
            async with asyncio.timeout(self._timeout):
                while has_more:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise _ClientGoneError
                    body += message.get("body", b"")
                    self._check_size(len(body))
                    handle.claim_bytes(len(body) - handle.size)
                    has_more = message.get("more_body", False)
        except TimeoutError:
            cause = f"the body did not arrive in {self._timeout:g} seconds (--client-timeout)"
            raise RequestError(HTTPStatus.REQUEST_TIMEOUT, None, cause) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (most := self._service.options.max_body_bytes):
            raise too_large(f"the body has more than the {most} bytes of --max-body-bytes")

    async def _send(self, send: Send, message: Message) -> None:
        """Sends in pieces, so that a client that does not read cannot fill the send buffer."""
        body, has_more = message.get("body", b""), message.get("more_body", False)
        try:
            for start in range(0, len(body) or 1, _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = {"body": body[start:end], "more_body": has_more or end < len(body)}
                async with asyncio.timeout(self._timeout):
                    await send({**message, **piece} if body else message)
        except TimeoutError:
            self._service.metrics.count_error(HTTPStatus.REQUEST_TIMEOUT)
            raise _ClientGoneError from None
