"""Times 32 streamed conversations through chat completions, Responses and Messages, in turn."""

import asyncio
import statistics
import sys
import time
import uuid

import aiohttp

from scripts.bench.local_server import local_server

REQUESTS, TOKENS, RUNS = 32, 64, 5
# Each route's fields for the messages and for the length.
ROUTES = {
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
}


async def seconds(port: int, route: str) -> float:
    async def converse(number: int) -> None:
        messages, length = ROUTES[route]
        body = {messages: [{"role": "user", "content": f"Tell story {number}."}], length: TOKENS}
        body |= {"stream": True, "temperature": 0, "ignore_eos": True}
        async with session.post(route, json=body | {"cache_salt": uuid.uuid4().hex}) as response:
            assert b'error":{' not in await response.read()

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as session:
        start = time.perf_counter()
        await asyncio.gather(*map(converse, range(REQUESTS)))
        return time.perf_counter() - start


[model] = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]
with local_server(model) as server:
    runs = [[asyncio.run(seconds(server.http_port, each)) for each in ROUTES] for _ in range(RUNS)]
medians = [statistics.median(times) for times in zip(*runs, strict=True)]
for route, median in zip(ROUTES, medians, strict=True):
    print(
        f"{route}: {REQUESTS * TOKENS / median:.0f} tokens/s, {medians[0] / median:.2f} of chat's"
    )
