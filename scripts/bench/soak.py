"""Starts a server on loopback, treats it badly over both protocols, and checks what is left.

Then it streams to one bystander, alone and beside the requests of heavy_requests.py.

Usage: soak.py [MODEL] [--requests 2000] [--clients 64] [--rounds 3].
It needs the `serve` extra, and Linux.
"""

import argparse
import asyncio
import collections
import io
import itertools
import json
import random
import socket
import statistics
import sys
import time
from collections.abc import Awaitable

import aiohttp
import grpc
from heavy_requests import HEAVY
from local_server import local_server
from prometheus_client.parser import text_string_to_metric_families
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

CONTEXT, SEQUENCES, QUEUE, CLIENT_TIMEOUT = 1024, 32, 64, 3
FLAGS = [
    "--dtype=float32",  # In 16 bits, the size of a batch may change a token.
    *(f"--max-model-len={CONTEXT}", f"--max-num-seqs={SEQUENCES}", f"--max-queue-depth={QUEUE}"),
    *(f"--client-timeout={CLIENT_TIMEOUT}", f"--kv-cache-memory-bytes={2**27}"),
]
PATIENCE = 600  # For one request.
MOST_GROWTH = 0.05
SETTLING_SECONDS = 12  # The server returns freed memory every 10.
MOST_SLOWDOWN = 3  # Of the bystander's p99 gap between tokens.
SHARES = {"plain": 66, "cancelled": 20, "malformed": 10, "long": 2, "too long": 1, "stalled": 1}
EXPECTED = {"malformed": "invalid", "too long": "too large", "cancelled": "left", "stalled": "left"}
MALFORMED = [{"top_p": 7}, {"temperature": -1}, {"stop_token_ids": [10**7]}, {"min_tokens": 10**6}]
HTTP_OUTCOMES = {400: "invalid", 413: "too large", 429: "overloaded"}


class Clients:
    def __init__(self, session: aiohttp.ClientSession, stub: VllmEngineStub, port: int) -> None:
        self.session, self.stub, self.port = session, stub, port
        self.url = f"http://127.0.0.1:{port}"

    async def send(self, kind: str, rng: random.Random) -> str:
        length = {"long": CONTEXT - 40, "too long": 4 * CONTEXT}.get(kind, rng.randint(1, 24))
        prompt = [rng.randrange(3, 400) for _ in range(length)]
        params = {
            "max_tokens": rng.randint(1, 12),
            "n": rng.choice([1, 1, 1, 2]),
            "ignore_eos": True,
        }
        params |= rng.choice([{}, {"top_k": 9}, {"presence_penalty": 1}, {"logprobs": 2}])
        if kind == "malformed":
            params |= rng.choice(MALFORMED)
        if kind == "stalled":
            return await self.stall(prompt)
        exchange = rng.choice([self.over_http, self.over_grpc])
        if kind != "cancelled":
            return await asyncio.wait_for(exchange(prompt, params, rng.random() < 0.5), PATIENCE)
        endless = exchange(prompt, params | {"max_tokens": 900}, rng.random() < 0.5)
        try:
            return await asyncio.wait_for(endless, rng.uniform(0, 4))
        except TimeoutError:
            return "left"

    async def over_http(self, prompt: list[int], params: dict, stream: bool) -> str:
        body = {"prompt": prompt, "stream": stream, "stream_options": {"include_usage": True}}
        async with self.session.post(f"{self.url}/v1/completions", json=body | params) as response:
            text = await response.text()
        if not response.ok:
            status = 413 if "context_length_exceeded" in text else response.status
            return HTTP_OUTCOMES.get(status, text) if "message" in text else text
        last = json.loads(text.split("data: ")[-2] if stream else text)
        return answered(last.get("usage", {}).get("completion_tokens"), params)

    async def over_grpc(self, prompt: list[int], params: dict, stream: bool) -> str:
        request = pb.GenerateRequest(
            tokenized={"input_ids": prompt}, sampling_params=params, stream=stream
        )
        call = self.stub.Generate(request)
        try:
            return answered(sum([each.complete.completion_tokens async for each in call]), params)
        except grpc.aio.AioRpcError as error:
            if error.code().name == "RESOURCE_EXHAUSTED":
                return "overloaded" if "queue is full" in error.details() else "too large"
            return "invalid" if error.code().name == "INVALID_ARGUMENT" else str(error)
        finally:
            call.cancel()

    async def stall(self, prompt: list[int]) -> str:
        """Asks for more than the sockets can hold, and reads none of it."""
        body = {"prompt": (prompt * 200)[:200], "n": 16, "max_tokens": 1, "prompt_logprobs": 20}
        data = json.dumps(body | {"stream": True}).encode()
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
                b"Content-Length: %d\r\n\r\n%b" % (len(data), data)
            )
            await asyncio.sleep(10 * CLIENT_TIMEOUT)
        return "left"

    async def watch(self, gaps: list[float], texts: set[str]) -> None:
        """Streams the same request again and again, and notes the seconds between its chunks."""
        body = {"prompt": "The dog", "max_tokens": 64, "temperature": 0, "ignore_eos": True}
        while True:
            url, pieces, times = f"{self.url}/v1/completions", [], []
            async with self.session.post(url, json=body | {"stream": True}) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        times.append(time.perf_counter())
                        pieces.append(json.loads(line[6:])["choices"][0]["text"])
            gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
            texts.add("".join(pieces))

    async def post(self, route: str, data: bytes) -> int:
        headers = {"content-type": "application/json"}
        body = io.BytesIO(data)
        async with self.session.post(self.url + route, data=body, headers=headers) as response:
            await response.read()
            return response.status

    async def metrics(self) -> collections.Counter[str]:
        async with self.session.get(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        totals: collections.Counter[str] = collections.Counter()
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name + sample.labels.get("status", "")] += sample.value
        return totals

    async def resident_mib(self) -> float:
        return (await self.metrics())["process_resident_memory_bytes"] / 2**20


def answered(tokens: int | None, params: dict) -> str:
    wanted = params["max_tokens"] * params["n"]
    return "answered" if tokens == wanted else f"{tokens} of {wanted} tokens"


async def soak(clients: Clients, requests: int, at_once: int) -> list[str]:
    """Returns what went wrong."""
    rng = random.Random(0)
    kinds = [kind for kind, share in SHARES.items() for _ in range(requests * share // 100)]
    rng.shuffle(kinds)
    todo, outcomes, memory = list(enumerate(kinds)), collections.Counter(), []

    async def one(kind: str, seed: int) -> None:
        outcome = await clients.send(kind, random.Random(seed))
        outcomes[kind, outcome] += 1
        if outcome == "overloaded":
            await asyncio.sleep(3)  # Or a spell would use up the other clients' requests.

    async def client() -> None:
        while todo:
            number, kind = todo.pop()
            await one(kind, number)
            if number % (requests // 4) == requests // 8:  # A spell of overload.
                await asyncio.gather(*(one("burst", -number - i) for i in range(2 * QUEUE)))
            if number % (requests // 40 or 1) == 0:
                memory.append(await clients.resident_mib())

    await asyncio.gather(*(client() for _ in range(at_once)))
    await asyncio.sleep(CLIENT_TIMEOUT)
    after, problems = await clients.metrics(), []
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{count:5}  {kind}: {outcome}")
        if outcome not in (EXPECTED.get(kind, "answered"), "overloaded"):
            problems.append(f"{count} {kind} requests ended in {outcome}")
    print(f"Stalled readers dropped: {after['jax_engine:request_errors_total408']:.0f}")
    size = len(memory) // 4
    quarters = [statistics.median(memory[size * i : size * (i + 1)]) for i in range(4)]
    print("Resident MiB, by quarter:", ", ".join(f"{each:.0f}" for each in quarters))
    # The pool's pages become resident as they are first used.
    return problems + ["memory grew"] * (quarters[3] > (1 + MOST_GROWTH) * quarters[1])


async def beside_a_bystander(clients: Clients, work: Awaitable[object]) -> tuple[float, set[str]]:
    """The bystander's p99 gap between tokens, and its texts."""
    gaps: list[float] = []
    texts: set[str] = set()
    bystander = asyncio.ensure_future(clients.watch(gaps, texts))
    await work
    if not bystander.cancel():
        bystander.result()
    p50, p99 = (statistics.quantiles(gaps, n=100)[index] for index in (49, 98))
    print(f"{len(gaps)} gaps: p50 {p50:.3f} s, p99 {p99:.3f} s, longest {max(gaps):.3f} s")
    return p99, texts


async def send_heavy_requests(clients: Clients, rounds: int) -> list[str]:
    """Returns what went wrong."""
    async with clients.session.get(f"{clients.url}/v1/models") as response:
        vocab_size = (await response.json())["data"][0]["vocab_size"]
    # Encoded beforehand, so that the bystander's own process is free to read.
    bodies = {
        name: json.dumps(each.body(vocab_size), separators=",:") for name, each in HEAVY.items()
    }
    problems, memory = [], []

    async def send_all() -> None:
        for _ in range(rounds):
            for name, heavy in HEAVY.items():
                data = bodies[name].encode()
                sent = (clients.post(heavy.route, data) for _ in range(heavy.copies))
                if others := set(await asyncio.gather(*sent)) - set(heavy.statuses):
                    problems.append(f"{name} got {others}")
            memory.append(await clients.resident_mib())

    # The first grammar of any kind builds llguidance's tables of the vocabulary, which stay.
    ordinary = {"prompt": "a", "structured_outputs": {"regex": "a+"}}
    await clients.post("/v1/completions", json.dumps(ordinary).encode())
    print("The bystander alone: ", end="")
    alone, texts = await beside_a_bystander(clients, asyncio.sleep(30))
    memory.append(await clients.resident_mib())
    print("Beside heavy requests: ", end="")
    beside, other_texts = await beside_a_bystander(clients, send_all())
    await asyncio.sleep(SETTLING_SECONDS)
    memory.append(await clients.resident_mib())
    print("Resident MiB before, after each round, and settled:", *map(round, memory))
    problems += ["the bystander's text changed"] * (other_texts != texts)
    problems += ["the bystander was held up"] * (beside > MOST_SLOWDOWN * alone)
    return problems + ["heavy requests left memory"] * (memory[-1] > (1 + MOST_GROWTH) * memory[0])


async def leftovers(clients: Clients) -> list[str]:
    await asyncio.sleep(CLIENT_TIMEOUT)
    metrics = await clients.metrics()
    names = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
    return [f"{name} is not 0" for name in names if metrics[f"vllm:{name}"]]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000, help="At least 100")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="Of the heavy requests")
    arguments = parser.parse_args()
    with local_server(arguments.model, *FLAGS, JAX_LOG_COMPILES="1") as server:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
            ) as session,
            grpc.aio.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel,
        ):
            clients = Clients(session, VllmEngineStub(channel), server.http_port)
            problems = await soak(clients, arguments.requests, arguments.clients)
            problems += await send_heavy_requests(clients, arguments.rounds)
            problems += await leftovers(clients)
    warming, serving = server.log.split("jax-engine: ready")
    compiles = [part.count("Finished XLA compilation") for part in (warming, serving)]
    print("Compiles before it was ready: {}; after: {}".format(*compiles))
    problems += ["it compiled while serving"] * bool(compiles[1] or not compiles[0])
    problems += [f"its log has a traceback:\n{serving}"] * ("Traceback" in serving)
    problems += [f"its exit status was {server.status}"] * bool(server.status)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    asyncio.run(main())
