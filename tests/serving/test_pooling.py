"""Pooling over both protocols, against `LLM`."""

import base64

import numpy as np
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb

from jax_engine import LLM, AsyncLLM, PoolingParams
from tests.serving.harness import failing, paced, serving
from tests.support.internals import factory_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("serving pooling")

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 8}
TEXTS = ["The quick brown fox", "naïve café", "the dog sleeps in the sun"]


def pair_of(tiny_model, **options):
    engine = AsyncLLM(tiny_model, **LIMITS, **options)
    with LLM(tiny_model, **LIMITS, **options) as llm, serving(engine) as served:
        yield llm, served
    engine.close()


@pytest.fixture(scope="module")
def embedder(tiny_model):
    yield from pair_of(tiny_model, runner="pooling")


@pytest.fixture(scope="module")
def reranker(tiny_model):
    overrides = {"classifier_from_token": ["a", "b"], "id2label": {"0": "relevant"}}
    yield from pair_of(tiny_model, hf_overrides=overrides)


def assert_close(values, results):
    for value, result in zip(values, results, strict=True):
        np.testing.assert_allclose(np.ravel(value), result.outputs.data.ravel(), atol=1e-4)


def test_embeddings(embedder):
    llm, served = embedder
    params = PoolingParams(dimensions=9)
    expected = llm.embed(TEXTS, pooling_params=params, use_tqdm=False)
    ids = [result.prompt_token_ids for result in expected]
    for request in ({"input": TEXTS}, {"input": ids, "encoding_format": "float"}):
        response = served.openai.embeddings.create(model="tiny", dimensions=9, **request)
        assert_close([item.embedding for item in response.data], expected)
        assert response.usage.prompt_tokens == sum(map(len, ids))
    assert_close([each.values for each in served.client.embed(TEXTS, params).results], expected)
    routed = served.vllm.Embed(pb.EmbedRequest(tokenized={"input_ids": ids[0]}))
    assert_close([routed.embedding], llm.embed(TEXTS[0], use_tqdm=False))
    assert (routed.embedding_dim, routed.prompt_tokens) == (72, len(ids[0]))


def test_vectors_of_tokens(embedder):
    llm, served = embedder
    expected = llm.encode(TEXTS[0], pooling_task="token_embed", use_tqdm=False)
    [item] = served.post("/pooling", input=TEXTS[0], task="token_embed")["data"]
    assert np.shape(item["data"]) == expected[0].outputs.data.shape
    assert_close([item["data"]], expected)
    body = served.post("/pooling", input=TEXTS[0], task="token_embed", encoding_format="base64")
    assert_close([np.frombuffer(base64.b64decode(body["data"][0]["data"]), "<f4")], expected)


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_score_and_rerank(request, kind):
    llm, served = request.getfixturevalue(kind)
    expected = llm.score("dog", TEXTS, use_tqdm=False)
    for path, names in (("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "documents"))):
        body = served.post(path, **dict(zip(names, ("dog", TEXTS), strict=True)))
        assert_close([item["score"] for item in body["data"]], expected)
    assert_close([each.values for each in served.client.score("dog", TEXTS).results], expected)
    best = np.argsort([-result.outputs.score for result in expected])[:2].tolist()
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
        results = served.post(path, query="dog", documents=documents, top_n=2)["results"]
        assert [(r["index"], r["document"]["text"]) for r in results] == [
            (i, TEXTS[i]) for i in best
        ]
        assert_close([r["relevance_score"] for r in results], [expected[i] for i in best])


def test_classify_and_reward(reranker):
    llm, served = reranker
    expected = llm.classify(TEXTS, use_tqdm=False)
    items = served.post("/classify", input=TEXTS)["data"]
    assert_close([item["probs"] for item in items], expected)
    assert (items[2]["index"], items[2]["label"], items[2]["num_classes"]) == (2, "relevant", 1)
    response = served.client.classify(TEXTS)
    assert_close([each.values for each in response.results], expected)
    assert response.labels == ["relevant"]
    rewards = served.client.reward(TEXTS).results
    assert_close([each.values for each in rewards], llm.reward(TEXTS, use_tqdm=False))


def test_refusals(embedder):
    _, served = embedder
    for path, body, status, cause in [
        ("/v1/embeddings", {"input": []}, 400, "no input"),
        ("/v1/embeddings", {"input": [5] * 257}, 400, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, 400, "'normalize'"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, 400, "encoding_format"),
        ("/classify", {"input": "a"}, 400, "cannot do 'classify'"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, 400, "2 queries for 1"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("/v1/completions", {"prompt": "a"}, 400, "cannot generate"),
    ]:
        got, message = served.refusal(path, body)
        assert (got, cause in message) == (status, True), message


def test_a_long_text_leaves_the_tokenizer_to_the_others(embedder):
    llm, served = embedder
    text, encoder = "the dog " * 20_000, factory_of(served.service.llm).texts
    expected = llm.embed(text[:500], truncate_prompt_tokens=9, use_tqdm=False)
    [item] = served.post("/v1/embeddings", input=text, truncate_prompt_tokens=9)["data"]
    assert_close([item["embedding"]], expected)
    with encoder._slow_lane:
        assert served.post("/tokenize", prompt=text[:500])["count"] > 9


def test_abort_ends_an_embedding(embedder):
    _, served = embedder
    engine = served.service.llm
    with paced(engine):
        request = pb.EmbedRequest(request_id="e", tokenized={"input_ids": [9] * 256})
        call = served.vllm.Embed.future(request)
        eventually(lambda: engine.stats.running)
        served.vllm.Abort(pb.AbortRequest(request_ids=["e"]))
        with failing("ABORTED"):
            call.result()
    eventually(lambda: not engine.stats.used_pages)
