"""What every HTTP request passes through before its route."""

import asyncio
import contextlib
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jax_engine.serving.core.failures import RequestError, too_large
from jax_engine.serving.core.service import RequestHandle, Service
from jax_engine.serving.http.responses import error_response

OPEN_PATHS = ("/health", "/metrics")
_PIECE_BYTES = 2**16


class _ClientGoneError(Exception):
    """The client disconnected, or stopped reading."""


class AdmissionMiddleware:
    """Checks the API key, the body's size and the timeouts, and cancels on a disconnect."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._timeout = service.options.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def send_in_time(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await self._send(send, message)

        try:
            if scope["path"] in OPEN_PATHS:
                await self._app(scope, receive, send)  # It reads no body.
                return
            authorization = Headers(scope=scope).get("authorization", "")
            tenant = self._service.authenticate(authorization.encode("latin-1"))
            if scope["method"] == "POST":
                await self._post(scope, receive, send_in_time, tenant)
            else:
                await self._app(scope, receive, send)
        except _ClientGoneError:
            pass
        except Exception as error:
            failure = self._service.report(error)
            if not has_answered:
                await error_response(failure)(scope, receive, send)

    async def _post(self, scope: Scope, receive: Receive, send: Send, tenant: int) -> None:
        """Runs the route until it is done or the client has left, whichever is first."""
        headers = Headers(scope=scope)
        self._check_size(int(headers.get("content-length", 0)))
        with self._service.admit(tenant) as handle:
            inbox: asyncio.Queue[Message] = asyncio.Queue()
            body = await self._read_body(receive, handle)
            inbox.put_nowait({"type": "http.request", "body": body})
            # A web page can post any other type to this machine without the browser's check.
            if headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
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
