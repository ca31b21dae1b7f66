"""Times workloads on a running server, over HTTP or gRPC. It works against vLLM too."""

import asyncio
import contextlib
import json
import random
import ssl
import time
import urllib.parse
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import grpc
import numpy as np
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from jax_engine import InvalidInputError, JaxEngineError
from jax_engine.serving.bench.measure import Row, require_room, throughput_row
from jax_engine.serving.bench.workloads import GREEDY, BenchRequest, Workload, uniform

# Over HTTP a field that is left out would take the model's default.
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_LEAST_VOCABULARY = 10_000  # For a server that does not report its own.
_PERCENTILES = (50, 90, 99)


@contextlib.asynccontextmanager
async def connect(
    url: str, model: str, key: str | None, ca_file: str | None
) -> AsyncIterator["_Grpc | _Http"]:
    scheme, address, *_ = urllib.parse.urlsplit(url)
    if scheme not in ("http", "https", "grpc", "grpcs") or not address:
        raise InvalidInputError("--server must start with http://, https://, grpc:// or grpcs://")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        if scheme.startswith("http"):
            trusted = ssl.create_default_context(cafile=ca_file)
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=trusted),
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            ) as session:
                yield _Http(session, url.rstrip("/").removesuffix("/v1"), model)
        else:
            async with _channel(scheme, address, ca_file) as channel:
                yield _Grpc(VllmEngineStub(channel), list(headers.items()), model)
    except grpc.aio.AioRpcError as error:
        raise JaxEngineError(f"{url}: {error.code().name}: {error.details()}") from None
    except (aiohttp.ClientError, OSError) as error:
        raise JaxEngineError(f"{url}: {error}") from None


def _channel(scheme: str, address: str, ca_file: str | None) -> grpc.aio.Channel:
    if scheme == "grpc":
        return grpc.aio.insecure_channel(address)
    trusted = None if ca_file is None else Path(ca_file).read_bytes()
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trusted))


class _Grpc(NamedTuple):
    """A client of vLLM's gRPC service, which counts the tokens in each streamed message."""

    stub: Any
    metadata: list[tuple[str, str]]
    model: str

    async def sizes(self) -> tuple[int, int]:
        info = await self.stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=self.metadata)
        if self.model not in (info.served_model_name, info.model_path):
            raise InvalidInputError(f"the server has {info.served_model_name}, not {self.model}")
        return info.max_context_length, info.vocab_size

    async def token_counts(self, request: BenchRequest) -> AsyncIterator[int]:
        message = pb.GenerateRequest(
            request_id=f"bench-{id(request)}",
            tokenized=pb.TokenizedInput(input_ids=request.prompt),
            sampling_params=pb.SamplingParams(**request.params),
            stream=True,
        )
        async for response in self.stub.Generate(message, metadata=self.metadata):
            yield len(response.chunk.token_ids)


class _Http(NamedTuple):
    """A client of /v1/completions, which counts the tokens in each streamed event."""

    session: aiohttp.ClientSession
    url: str
    model: str

    async def sizes(self) -> tuple[int, int]:
        async with self.session.get(f"{self.url}/v1/models") as response:
            await self._require_success(response)
            cards = {card["id"]: card for card in (await response.json())["data"]}
        if (card := cards.get(self.model)) is None:
            raise InvalidInputError(f"the server has {', '.join(cards)}, not {self.model}")
        return card.get("max_model_len", 2**31), card.get("vocab_size", _LEAST_VOCABULARY)

    async def token_counts(self, request: BenchRequest) -> AsyncIterator[int]:
        body = {"model": self.model, "prompt": request.prompt, **_NEUTRAL, **request.params}
        body |= {"stream": True, "return_token_ids": True}
        async with self.session.post(f"{self.url}/v1/completions", json=body) as response:
            await self._require_success(response)
            unread = b""
            async for data in response.content.iter_any():
                *events, unread = (unread + data).split(b"\n\n")
                for event in (json.loads(e[5:]) for e in events if e.startswith(b"data: {")):
                    if "error" in event:
                        raise JaxEngineError(f"{self.url}: {event['error']['message']}")
                    yield sum(len(each.get("token_ids") or ()) for each in event["choices"])

    async def _require_success(self, response: aiohttp.ClientResponse) -> None:
        if not response.ok:
            text = " ".join((await response.text()).split())[:300]
            raise JaxEngineError(f"{self.url}: status {response.status}: {text}")


@dataclass
class _Samples:
    """One workload's seconds: for each run, to each first token, and between tokens."""

    runs: list[float] = field(default_factory=list)
    first: list[float] = field(default_factory=list)
    between: list[float] = field(default_factory=list)


async def measure(
    remote: _Grpc | _Http, workloads: dict[str, Workload], runs: int, concurrency: int | None
) -> list[Row]:
    max_model_len, vocab = await remote.sizes()
    rng = random.Random()  # The server's prefix cache outlives this process.
    shapes = {name: workload(rng, vocab) for name, workload in workloads.items()}
    for requests in shapes.values():
        require_room(requests, max_model_len)
    await _run(remote, uniform(2, 1, 1, GREEDY)(rng, vocab), concurrency, _Samples())
    samples = {name: _Samples() for name in workloads}
    for name in [*workloads] * runs:
        await _run(remote, workloads[name](rng, vocab), concurrency, samples[name])
    return [
        throughput_row(name, shapes[name], each.runs)
        | _percentiles("ttft", each.first)
        | _percentiles("itl", each.between)
        for name, each in samples.items()
    ]


async def _run(
    remote: _Grpc | _Http, requests: list[BenchRequest], concurrency: int | None, samples: _Samples
) -> None:
    slots = asyncio.Semaphore(concurrency or len(requests))

    async def send(request: BenchRequest) -> None:
        async with slots:
            tokens, latest = 0, time.perf_counter()
            async for count in remote.token_counts(request):
                if count:
                    now = time.perf_counter()
                    (samples.between if tokens else samples.first).append(now - latest)
                    tokens, latest = tokens + count, now
        if tokens != request.params["max_tokens"]:
            raise JaxEngineError(
                f"the server sent {tokens} of {request.params['max_tokens']} tokens"
            )

    start = time.perf_counter()
    await asyncio.gather(*map(send, requests))
    samples.runs.append(time.perf_counter() - start)


def _percentiles(name: str, seconds: list[float]) -> Row:
    return {
        f"{name}_p{p}_ms": 1000 * float(np.percentile(seconds, p)) if seconds else None
        for p in _PERCENTILES
    }
