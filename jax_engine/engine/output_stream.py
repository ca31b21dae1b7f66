"""The outputs of a call to `AsyncLLM`, as its reader sees them."""

import asyncio
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from jax_engine.console import logger
from jax_engine.errors import JaxEngineError
from jax_engine.outputs import PoolingRequestOutput, RequestOutput

Output = TypeVar("Output", RequestOutput, PoolingRequestOutput)


class Mailbox:
    """Holds one item for each request, which grows for as long as no one reads it."""

    def __init__(self, requests: int, on_output: Callable[[Any], None] | None) -> None:
        self.unread: dict[str, Any] = {}
        self.open_requests = requests
        self.error: JaxEngineError | None = None
        self.changed = asyncio.Event()
        self._on_output = on_output

    def put(self, news: list[Any] | JaxEngineError) -> None:
        self.changed.set()
        if isinstance(news, JaxEngineError):
            self.error = news
            return
        for output in news:
            self._tell(output)
            self.open_requests -= output.finished
            if (earlier := self.unread.setdefault(output.request_id, output)) is not output:
                extend(earlier, output)

    async def wait(self) -> None:
        if self.error is not None:
            raise self.error
        self.changed.clear()
        await self.changed.wait()

    def _tell(self, output: Any) -> None:
        try:
            if self._on_output is not None:
                self._on_output(output)
        except Exception:  # Other callers' outputs arrive in the same delivery.
            logger.exception("jax-engine: on_output failed")


class OutputStream(Generic[Output]):
    """Each item holds what one request has added since its last item, however long ago that was.

    Leaving its `with` block, or dropping it, aborts what is left.
    """

    def __init__(
        self, request_ids: list[str], mailbox: Mailbox, abort: Callable[[], None], owner: object
    ) -> None:
        self.request_ids = request_ids  # In the order of the prompts.
        self._mailbox = mailbox
        self._abort: Callable[[], object] = weakref.finalize(self, abort)
        self._owner = owner  # An engine that is dropped stops.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        mailbox = self._mailbox
        while not mailbox.unread:
            if not mailbox.open_requests:
                raise StopAsyncIteration
            await mailbox.wait()
        return mailbox.unread.pop(next(iter(mailbox.unread)))

    async def finish(self) -> list[Output]:
        """Waits for the end. Returns all that is unread, in the order of the prompts."""
        mailbox = self._mailbox
        while mailbox.open_requests:
            await mailbox.wait()
        return [mailbox.unread.pop(key) for key in self.request_ids if key in mailbox.unread]

    def abort(self) -> None:
        """The open samples end with the finish reason "abort", and their pages are freed."""
        self._abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()


def extend(whole: RequestOutput, more: RequestOutput) -> None:
    whole.finished = more.finished
    samples = {sample.index: sample for sample in whole.outputs}
    for new in more.outputs:
        if (sample := samples.setdefault(new.index, new)) is new:
            continue
        sample.text += new.text
        sample.token_ids += new.token_ids
        if sample.logprobs is not None:
            sample.logprobs += new.logprobs or ()
        sample.cumulative_logprob, sample.error = new.cumulative_logprob, new.error
        sample.finish_reason, sample.stop_reason = new.finish_reason, new.stop_reason
    whole.outputs = [samples[index] for index in sorted(samples)]


def snapshot(output: RequestOutput) -> RequestOutput:
    """A copy that `extend` on the original leaves alone."""
    samples = [
        dataclasses.replace(
            sample,
            token_ids=list(sample.token_ids),
            logprobs=None if sample.logprobs is None else list(sample.logprobs),
        )
        for sample in output.outputs
    ]
    return dataclasses.replace(output, outputs=samples)
