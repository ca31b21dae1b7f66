"""Adapters as models, on both protocols, and the metrics of adapters and of speculation."""

import pytest

from jax_engine import AsyncLLM, InvalidInputError
from tests.serving.harness import failing, paced, serving
from tests.support.adapters import write_adapter
from tests.support.helpers import SMALL_LIMITS, generate, greedy, small_llm

ASK = {"prompt": "The dog", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(["given", "within/later", "outside"]):
        write_adapter(folder / name, seed)
    (folder / "within/link").symlink_to(folder / "outside")
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    llm = AsyncLLM(tiny_model, enable_lora=True, speculative_config=drafts, **SMALL_LIMITS)
    flags = {"lora_modules": [f"first={folder}/given"], "lora_dir": str(folder / "within")}
    with serving(llm, **flags) as served:
        served.folder = folder
        yield served
    llm.close()


def test_an_adapter_is_a_model_in_every_protocol(server, tiny_model):
    with small_llm(tiny_model, lora=server.folder / "given") as merged:
        text = generate(merged, ASK["prompt"], greedy(8))[0].outputs[0].text
        reply = merged.chat(CHAT, greedy(4), use_tqdm=False)[0].outputs[0].text
    cards = server.openai.models.list().data
    assert [(card.id, card.parent) for card in cards] == [("tiny", None), ("first", "tiny")]
    answer = server.post("/v1/completions", model="first", **ASK)
    assert (answer["model"], answer["choices"][0]["text"]) == ("first", text)
    assert server.post("/v1/completions", **ASK)["choices"][0]["text"] != text
    assert (
        "".join(x.text for x in server.client.generate("The dog", greedy(8), model="first")) == text
    )
    assert "".join(x.text for x in server.client.chat(CHAT, greedy(4), model="first")) == reply
    own = {"model": "first", "temperature": 0}
    response = server.openai.responses.create(input="Hi", max_output_tokens=4, **own)
    message = server.post("/v1/messages", messages=CHAT, max_tokens=4, **own)
    assert (response.model, response.output_text) == ("first", reply)
    assert (message["model"], message["content"][0]["text"]) == ("first", reply)


def test_adapters_come_and_go_and_an_open_request_keeps_its_own(server):
    assert server.fetch("/v1/load_lora_adapter", {"lora_name": "b", "lora_path": "later"})[0] == 200
    assert list(server.client.get_model().adapters) == ["first", "b"]
    text = server.post("/v1/completions", model="b", **ASK)["choices"][0]["text"]
    with paced(server.service.llm):
        chunks = server.client.generate("The dog", greedy(8), model="b")
        first = next(chunks)
        assert server.metric("vllm:lora_requests_info", running_lora_adapters="b", max_lora="1")
        assert server.fetch("/v1/unload_lora_adapter", {"lora_name": "b"})[0] == 200
        assert "".join(chunk.text for chunk in (first, *chunks)) == text
    assert server.refusal("/v1/completions", {"model": "b", **ASK})[0] == 404
    assert "c" in server.client.load_adapter("c", str(server.folder / "within/later")).adapters
    with failing("INVALID_ARGUMENT", "served already"):
        server.client.load_adapter("c", "later")
    server.client.load_adapter("c", "later", replace=True)
    assert list(server.client.unload_adapter("c").adapters) == ["first"]
    with failing("NOT_FOUND", "no adapter 'c'"):
        server.client.unload_adapter("c")


def test_only_adapters_within_the_folder_load(server, served):
    for path in [
        "../outside",
        str(server.folder / "outside"),
        "link",
        "a/hub-name",
        "\0",
        "x" * 999,
    ]:
        status, why = server.refusal("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": path})
        assert (status, why.endswith("is no folder within --lora-dir")) == (400, True)
    for name, path, cause in [("tiny", "later", "already"), ("x", ".", "adapter_config.json")]:
        with failing("INVALID_ARGUMENT", cause):
            server.client.load_adapter(name, path)
    for route in ("load", "unload"):
        body = {"lora_name": "x"} | ({"lora_path": "later"} if route == "load" else {})
        assert "--lora-dir" in served.refusal(f"/v1/{route}_lora_adapter", body)[1]


def test_the_flags_need_enable_lora(engine):
    with (
        pytest.raises(InvalidInputError, match="need --enable-lora"),
        serving(engine, lora_dir="."),
    ):
        pass


def test_speculation_has_vllms_metrics(server):
    server.post("/v1/completions", **ASK | {"max_tokens": 30, "allowed_token_ids": [7]})
    drafts, tokens, accepted = (
        server.metric(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert tokens >= accepted == server.metric(name) > 12
    assert drafts >= server.metric(name, position="0") >= server.metric(name, position="1")
