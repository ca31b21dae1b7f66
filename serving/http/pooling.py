"""/v1/embeddings, /pooling, /classify, /score and /rerank."""

import base64
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from jax_engine import PoolingOutput, PoolingRequestOutput
from jax_engine.serving.core.service import RequestHandle
from jax_engine.serving.http import bodies
from jax_engine.serving.http.encoding import Json, json_response


async def embed(handle: RequestHandle, body: bodies.EmbeddingBody) -> Response:
    results = await _encode(handle, body, "embed")
    return await _listing(
        handle, results, lambda out: {"object": "embedding", "embedding": _values(out, body)}
    )


async def encode(handle: RequestHandle, body: bodies.EncodeBody) -> Response:
    results = await _encode(handle, body, body.task)
    return await _listing(
        handle, results, lambda out: {"object": "pooling", "data": _values(out, body)}
    )


async def classify(handle: RequestHandle, body: bodies.ClassifyBody) -> Response:
    results = await _encode(handle, body, "classify")
    labels = handle.service.class_labels(body.pooling_params(), len(results[0].outputs.data))

    def item(out: PoolingOutput) -> Json:
        return {"label": labels[out.data.argmax()], "probs": out.probs, "num_classes": len(labels)}

    return await _listing(handle, results, item)


async def score(handle: RequestHandle, body: bodies.ScoreBody) -> Response:
    queries, documents = (
        [each] if isinstance(each, str) else each for each in (body.queries, body.documents)
    )
    results = await handle.score(queries, documents, body.pooling_params())
    return await _listing(handle, results, lambda out: {"object": "score", "score": out.score})


async def rerank(handle: RequestHandle, body: bodies.RerankBody) -> Response:
    handle.claim(len(body.documents))
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    results = await handle.score([body.query], texts, body.pooling_params())
    scores = [result.outputs.score for result in results]
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
    ranked = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in best
    ]
    return await json_response(lambda: {**_envelope(handle, results), "results": ranked})


async def _encode(
    handle: RequestHandle, body: bodies.ClassifyBody, task: str | None
) -> list[PoolingRequestOutput]:
    prompts = bodies.prompts_of(handle, "input", body.input)
    params = await handle.prepare(body.pooling_params)
    return await handle.pool(handle.llm.encode, prompts, pooling_params=params, pooling_task=task)


def _values(output: PoolingOutput, body: bodies.EmbeddingBody) -> Any:
    if body.encoding_format == "base64":
        return base64.b64encode(output.data.astype("<f4").tobytes()).decode()
    return output.data.tolist()


async def _listing(
    handle: RequestHandle,
    results: list[PoolingRequestOutput],
    item: Callable[[PoolingOutput], Json],
) -> Response:
    def build() -> Json:
        data = [{"index": index, **item(each.outputs)} for index, each in enumerate(results)]
        return {**_envelope(handle, results), "object": "list", "data": data}

    return await json_response(build)


def _envelope(handle: RequestHandle, results: list[PoolingRequestOutput]) -> Json:
    tokens = sum(len(result.prompt_token_ids) for result in results)
    return {
        "id": f"pool-{handle.id}",
        "created": int(time.time()),
        "model": handle.service.names[0],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
