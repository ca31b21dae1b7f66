"""Both gRPC services, against `LLM`. vLLM's is called through the stubs that routers use."""

import dataclasses
import hashlib
import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2
from transformers import AutoTokenizer

from jax_engine import PoolingParams, SamplingParams, StructuredOutputsParams
from jax_engine.client import messages
from tests.serving.harness import failing, generate_request, paced, serving
from tests.support.helpers import (
    first_output,
    generate,
    greedy,
    output_logprobs_of,
    prompt_logprobs_of,
    seeded,
)

pytestmark = pytest.mark.xdist_group("serving")

IDS = [0, *range(10, 45)]
LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_generate(llm, served, stream):
    fields = {"n": 2, "seed": 0, "max_tokens": 8, "top_k": 30, "logprobs": 2, "prompt_logprobs": 1}
    fields |= {"ignore_eos": True, "frequency_penalty": 0.5, "logit_bias": {7: 2}}
    [result] = generate(llm, {"prompt_token_ids": IDS}, SamplingParams(**fields))
    responses = list(served.vllm.Generate(generate_request(IDS, stream=stream, **fields)))
    completes = {r.complete.index: r.complete for r in responses if r.HasField("complete")}
    for expected in result.outputs:
        complete = completes[expected.index]
        assert (complete.output_ids, complete.finish_reason) == (expected.token_ids, "length")
        assert (complete.prompt_tokens, complete.completion_tokens) == (36, 8)
        scores = complete.output_logprobs
        assert scores.token_logprobs == pytest.approx(output_logprobs_of(expected), abs=1e-4)
        by_rank = {each.rank: token for token, each in expected.logprobs[0].items()}
        assert scores.top_logprobs[0].token_ids == [by_rank[1], by_rank[2]]
        first, *rest = complete.input_logprobs.token_logprobs
        assert not first.HasField("value")
        assert [each.value for each in rest] == pytest.approx(prompt_logprobs_of(result), abs=1e-4)
        chunks = [
            r.chunk for r in responses if r.HasField("chunk") and r.chunk.index == expected.index
        ]
        assert [token for c in chunks for token in c.token_ids] == expected.token_ids * stream
        assert sum(chunk.completion_tokens for chunk in chunks) == 8 * stream
        assert sum(chunk.HasField("input_logprobs") for chunk in chunks) == stream


def test_fields_that_are_not_sent_mean_what_they_do_in_vllm(llm, served):
    [response] = served.vllm.Generate(generate_request("The dog", seed=5, ignore_eos=True))
    assert response.complete.output_ids == first_output(llm, "The dog", seeded(5, None)).token_ids


def test_stops_constraints_and_truncation(llm, served):
    def complete(prompt="The dog", **fields):
        return next(
            served.vllm.Generate(generate_request(prompt, temperature=0, **fields))
        ).complete

    tokens = first_output(llm, "The dog", greedy()).token_ids
    assert complete(stop_token_ids=[tokens[2]]).matched_token_id == tokens[2]
    assert complete(regex="abc+", stop=["bc"]).matched_stop_str == "bc"
    for constraint in ({"choice": {"choices": ["5"]}}, {"json_schema": '{"const": 5}'}):
        assert llm.get_tokenizer().decode(list(complete(**constraint).output_ids)) == "5</s>"
    assert complete(IDS, truncate_prompt_tokens=4, max_tokens=1).prompt_tokens == 4


def test_status_codes(served):
    for code, cause, request in [
        ("INVALID_ARGUMENT", "the prompt is empty", pb.GenerateRequest()),
        ("INVALID_ARGUMENT", "token id 410", generate_request([410])),
        ("INVALID_ARGUMENT", "top_p must be", generate_request("a", top_p=2)),
        ("INVALID_ARGUMENT", "structural_tag", generate_request("a", structural_tag="{}")),
        ("INVALID_ARGUMENT", "invalid", generate_request("a", json_schema="é" * 20_000)),
        ("UNIMPLEMENTED", "mm_inputs", pb.GenerateRequest(text="a", mm_inputs={"im_token_id": 1})),
        ("RESOURCE_EXHAUSTED", "max_model_len", generate_request([5] * 256)),
        ("INTERNAL", "no token to choose", generate_request("a", regex="", min_tokens=1)),
    ]:
        with failing(code, cause):
            list(served.vllm.Generate(request))
    with failing("INVALID_ARGUMENT", "--runner pooling"):
        served.vllm.Embed(pb.EmbedRequest(tokenized={"input_ids": [1]}))
    with failing("INVALID_ARGUMENT", "is no GenerateRequest"):
        list(served.channel.unary_stream("/jax_engine.v1.Inference/Generate")(b"\xff\xff"))
    with failing("UNIMPLEMENTED"):
        served.vllm.StartProfile(common_pb2.StartProfileRequest())
    with failing("UNIMPLEMENTED"):
        list(served.vllm.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest()))


def test_abort_loads_and_flush(engine, served):
    def cached():
        return next(
            served.vllm.Generate(generate_request(IDS, max_tokens=1))
        ).complete.cached_tokens

    with paced(engine):
        call = served.vllm.Generate(generate_request(IDS, stream=True, request_id="r", n=5, **LONG))
        while next(call).chunk.index != 3:
            pass
        [load] = served.vllm.GetLoads(pb.GetLoadsRequest()).loads
        assert (load.num_running_reqs, load.num_waiting_reqs, load.num_total_reqs) == (4, 1, 5)
        assert 0 < load.token_usage == load.num_used_tokens / load.max_total_num_tokens
        assert served.vllm.GetServerInfo(pb.GetServerInfoRequest()).active_requests == 1
        assert not served.vllm.FlushCache(common_pb2.FlushCacheRequest()).success
        served.vllm.Abort(pb.AbortRequest(request_ids=["other", "r"]))
        assert [r.complete.finish_reason for r in call if r.HasField("complete")] == ["abort"] * 5
    assert cached() == 32
    assert served.vllm.FlushCache(common_pb2.FlushCacheRequest(timeout_s=60)).success
    assert cached() == 0


def test_model_info(served):
    info = served.vllm.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.is_generation, info.model_type) == ("tiny", True, "llama")
    assert (info.max_context_length, info.vocab_size, info.eos_token_ids) == (256, 410, [1])
    assert served.vllm.HealthCheck(pb.HealthCheckRequest()).healthy
    assert served.client.get_model().tasks == ["generate"]


def test_the_tokenizer_is_sent_with_the_template_in_force(engine, tmp_path):
    with serving(engine, chat_template="{{ 'mine' }}") as served:
        chunks = list(served.vllm.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    assert not [*tmp_path.glob("*.safetensors")]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode("The <think>") == engine.get_tokenizer().encode("The <think>")
    assert tokenizer.apply_chat_template([{"role": "user"}], tokenize=False) == "mine"


def test_our_service_streams_text(llm, served):
    params = seeded(2, 10, n=2, logprobs=1, prompt_logprobs=0, allowed_token_ids=list(range(400)))
    conversation = [{"role": "user", "content": "Hello"}]
    for chunks, [result] in [
        (served.client.generate("The dog", params), generate(llm, "The dog", params)),
        (served.client.generate(IDS, params), generate(llm, {"prompt_token_ids": IDS}, params)),
        (served.client.chat(conversation, params), llm.chat(conversation, params, use_tqdm=False)),
    ]:
        chunks = list(chunks)
        scores = [each.chosen.logprob for each in chunks[0].prompt_logprobs]
        assert scores == pytest.approx(prompt_logprobs_of(result), abs=1e-4)
        for expected in result.outputs:
            own = [chunk for chunk in chunks if chunk.index == expected.index]
            assert "".join(chunk.text for chunk in own) == expected.text
            assert [
                e.chosen.token_id for chunk in own for e in chunk.logprobs
            ] == expected.token_ids
            assert own[-1].finish_reason == "length"
    five = SamplingParams(structured_outputs=StructuredOutputsParams(json={"const": 5}))
    assert "".join(chunk.text for chunk in served.client.generate("a", five)) == "5"


def test_reflection_describes_both_services(served):
    database = ProtoReflectionDescriptorDatabase(served.channel)
    pool = descriptor_pool.DescriptorPool(database)
    methods = {
        name: pool.FindServiceByName(name).methods_by_name for name in database.get_services()
    }
    assert "Chat" in methods["jax_engine.v1.Inference"]
    assert "GetLoads" in methods["vllm.grpc.engine.VllmEngine"]
    assert "Check" in methods["grpc.health.v1.Health"]


@pytest.mark.parametrize(
    ("message", "definition"),
    [
        (messages.SamplingParams, SamplingParams),
        (messages.StructuredOutputs, StructuredOutputsParams),
        (messages.PoolingParams, PoolingParams),
    ],
)
def test_our_messages_have_every_field(message, definition):
    names = {field.name for field in dataclasses.fields(definition)}
    assert set(message.DESCRIPTOR.fields_by_name) == names


def test_the_generated_messages_match_the_proto_file(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'set'}"]
    subprocess.run([*protoc, messages.DESCRIPTOR.name], cwd=Path(__file__).parents[2], check=True)
    [compiled] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for part in (message, *message.nested_type):
            for field in part.field:
                field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(
        messages.DESCRIPTOR.serialized_pb
    )


def test_the_client_needs_no_jax(served):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'numpy', 'transformers']));"
        "from jax_engine.client import Client; print(Client(sys.argv[1]).get_model().name)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, served.address], text=True)
    assert output == "tiny\n"
