"""A running server, as the benchmark reaches it. vLLM speaks both protocols too."""

import contextlib
import json
import ssl
import urllib.parse
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import aiohttp
import grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from jax_engine import InvalidInputError, JaxEngineError
from jax_engine.serving.bench.workloads import BenchRequest

# Over HTTP a field that is left out would take the model's default.
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_LEAST_VOCABULARY = 10_000  # For a server that does not tell.


class Sizes(NamedTuple):
    max_model_len: int
    vocab_size: int


class Remote(Protocol):
    async def sizes(self) -> Sizes: ...

    def tokens(self, job: BenchRequest) -> AsyncIterator[int]:
        """How many came in each message."""


@contextlib.asynccontextmanager
async def connect(
    url: str, model: str, key: str | None, ca_file: str | None
) -> AsyncIterator[Remote]:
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
    stub: Any
    metadata: list[tuple[str, str]]
    model: str

    async def sizes(self) -> Sizes:
        info = await self.stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=self.metadata)
        if self.model not in (info.served_model_name, info.model_path):
            raise InvalidInputError(f"the server has {info.served_model_name}, not {self.model}")
        return Sizes(info.max_context_length, info.vocab_size)

    async def tokens(self, job: BenchRequest) -> AsyncIterator[int]:
        request = pb.GenerateRequest(
            request_id=f"bench-{id(job)}",
            tokenized=pb.TokenizedInput(input_ids=job.prompt),
            sampling_params=pb.SamplingParams(**job.params),
            stream=True,
        )
        async for response in self.stub.Generate(request, metadata=self.metadata):
            yield len(response.chunk.token_ids)


class _Http(NamedTuple):
    session: aiohttp.ClientSession
    url: str
    model: str

    async def sizes(self) -> Sizes:
        async with self.session.get(f"{self.url}/v1/models") as response:
            await self._require_success(response)
            cards = {card["id"]: card for card in (await response.json())["data"]}
        if (card := cards.get(self.model)) is None:
            raise InvalidInputError(f"the server has {', '.join(cards)}, not {self.model}")
        return Sizes(card.get("max_model_len", 2**31), card.get("vocab_size", _LEAST_VOCABULARY))

    async def tokens(self, job: BenchRequest) -> AsyncIterator[int]:
        body = {"model": self.model, "prompt": job.prompt, **_NEUTRAL, **job.params}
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
