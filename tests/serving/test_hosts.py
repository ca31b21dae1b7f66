"""Two real processes, with two CPU devices each, against one process with one."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np

from jax_engine import LLM, SamplingParams, StructuredOutputsParams
from tests.serving.harness import Command, failing, generate_request
from tests.support import quantized, tiny_models
from tests.support.adapters import write_adapter
from tests.support.helpers import generate, greedy, random_prompts, seeded, tokens_of
from tests.support.hosts import HOST_VARIABLES, ON_LOOPBACK, free_address
from tests.support.waiting import PATIENCE, eventually

LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 8}
PROMPTS = random_prompts(21, 3, 9)
PARAMS = [
    greedy(12),
    seeded(5, 12, n=2, top_p=0.9, repetition_penalty=1.3, logit_bias={7: 3}),
    SamplingParams(seed=1, structured_outputs=StructuredOutputsParams(regex="[a-f]{4}[0-9]{3}")),
]
SECRET = "known to both hosts"
ENDLESS = {"n": 64, "max_tokens": 250, "ignore_eos": True, "stream": True}


@contextlib.contextmanager
def two_hosts(folder, model, *, follower_model=None, **options):
    options = {"tensor_parallel_size": 4, **options}
    options |= {"coordinator_address": free_address(), "num_processes": 2}
    flags = [f"--{name}={value}" for name, value in (LIMITS | options).items()]
    flags += ["--port=0", "--grpc-port=0", "--probe-port=0"]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Command(
                    folder / f"rank {rank}",
                    own,
                    *flags,
                    f"--process-id={rank}",
                    prelude=ON_LOOPBACK,
                    JAX_ENGINE_GROUP_SECRET=SECRET,
                    **HOST_VARIABLES,
                )
            )
            for rank, own in enumerate((model, follower_model or model))
        ]


def served_tokens(served):
    tokens = []
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        chunks = list(served.client.generate(prompt["prompt_token_ids"], params))
        for index in range(params.n):
            tokens.append([token for c in chunks if c.index == index for token in c.token_ids])
    return tokens


def assert_ends(command, cause):
    assert command.process.wait(PATIENCE) > 0, command.log
    assert cause in command.log.splitlines()[-1], command.log


def test_generation_aborts_idleness_and_a_drain(llm, tiny_model, tmp_path):
    with two_hosts(tmp_path, tiny_model, peer_timeout=4) as (leader, follower):
        expected = tokens_of(generate(llm, PROMPTS, PARAMS))
        leader.wait_for("jax-engine: ready")
        with leader.endpoints() as served, follower.endpoints() as probes:
            assert list(probes.ports) == ["probes"]
            assert probes.is_healthy(port="probes")
            call = served.vllm.Generate(generate_request("a", **ENDLESS))
            next(call)
            call.cancel()
            assert served_tokens(served) == expected
            eventually(lambda: served.metric("vllm:kv_cache_usage_perc") == 0)
            assert served.metric("vllm:request_success_total", finished_reason="abort") > 0

            time.sleep(5)  # Idle for longer than a rank may be silent.
            follower.process.send_signal(signal.SIGTERM)  # It stays for the leader's drain.
            assert served_tokens(served) == expected
            leader.process.send_signal(signal.SIGTERM)
        assert [each.process.wait(PATIENCE) for each in (leader, follower)] == [0, 0], follower.log
        assert SECRET not in leader.log + follower.log


def test_quantized_offloaded_replicas_until_a_follower_is_killed(tiny_model, tmp_path):
    options = {"quantization": "int8", "cpu_offload_gb": 1}
    options |= {"data_parallel_size": 2, "tensor_parallel_size": 2}
    with two_hosts(tmp_path, tiny_model, **options) as (leader, follower):
        with LLM(tiny_model, quantization="int8", **LIMITS) as llm:
            expected = tokens_of(generate(llm, PROMPTS, PARAMS))
        leader.wait_for("jax-engine: ready")
        with leader.endpoints() as served:
            assert served_tokens(served) == expected
            call = served.vllm.Generate(generate_request("a", **ENDLESS))
            next(call)
            follower.process.kill()
            with failing("UNAVAILABLE", "rank 1 was lost"):
                list(call)
        assert_ends(leader, "rank 1 was lost")


def test_embeddings_until_the_leader_freezes(tiny_model, tmp_path):
    with two_hosts(tmp_path, tiny_model, runner="pooling", peer_timeout=4) as (leader, follower):
        with LLM(tiny_model, runner="pooling", **LIMITS) as llm:
            expected = [result.outputs.data for result in llm.embed(PROMPTS, use_tqdm=False)]
        leader.wait_for("jax-engine: ready")
        with leader.endpoints() as served:
            results = served.client.embed([each["prompt_token_ids"] for each in PROMPTS]).results
        np.testing.assert_allclose([each.values for each in results], expected, atol=1e-4)
        leader.process.send_signal(signal.SIGSTOP)
        assert_ends(follower, "rank 0 was silent for peer_timeout (4 seconds)")


def test_ranks_with_different_weights_both_end(tiny_model, tmp_path):
    def fine_tune(tensors):
        tensors["model.layers.2.mlp.down_proj.weight"] *= 1.01

    other = tiny_models.edit_tensors(tiny_models.write_model(tmp_path / "other"), fine_tune)
    with two_hosts(tmp_path, tiny_model, follower_model=other) as commands:
        for command in commands:
            assert_ends(command, "the digest of the model's weights is")


SCRIPT = """
import json, sys, jax, pytest
from jax_engine import LLM, InvalidInputError, JaxEngineError, LoRARequest, SamplingParams
from safetensors.numpy import load_file

model, options, prompts, adapter = sys.argv[1], *map(json.loads, sys.argv[2:])
params = SamplingParams(seed=2, max_tokens=6, logprobs=1, ignore_eos=True)
with LLM(model, tensor_parallel_size=4, **options) as llm:
    rank = jax.process_index()
    with pytest.raises(InvalidInputError):
        llm.generate({"prompt_token_ids": [-1]})
    llm.sleep(level=2)
    with pytest.raises(JaxEngineError, match="asleep"):
        llm.generate(prompts)
    with pytest.raises(JaxEngineError, match="were dropped"):
        llm.wake_up()
    with pytest.raises(JaxEngineError, match="there is no folder"):
        llm.update_weights(model + "/absent" * rank)
    llm.update_weights(load_file(model + "/model.safetensors"))
    llm.wake_up()
    with jax.transfer_guard("disallow"):  # The caller's own settings.
        results = llm.generate(prompts, params, use_tqdm=False)

options["speculative_config"] = {"model": model, "num_speculative_tokens": 3, "adaptive": False}
options["enable_lora"] = True
options |= {"data_parallel_size": 4, "enable_expert_parallel": True, "kv_offloading_size": 0.01}
options |= {"max_num_seqs": 1, "max_model_len": 52, "block_size": 4}
llm = LLM(model, **options)  # It is left to close at exit.
if rank == 0:  # The other rank follows.
    llm.sleep(level=2)
    llm.update_weights(model)
    llm.wake_up()
streamed = [token for item in llm.stream(prompts[0], params) for token in item.outputs[0].token_ids]
params = SamplingParams(seed=2, max_tokens=40, allowed_token_ids=[7, 8])
others = [{"prompt_token_ids": [token] * 11} for token in range(3, 11)]
llm.generate(others, params, use_tqdm=False)  # They fill every device's pool.
results += llm.generate(others[:4] + prompts[:1], params, use_tqdm=False)
assert [result.num_cached_tokens for result in results[2:6]] == [8] * 4
# The drafter has no adapter, so some drafts are right and some are wrong.
results += llm.generate(prompts[0], params, lora_request=LoRARequest("a", 1, adapter))
print("tokens", json.dumps([*(result.outputs[0].token_ids for result in results), streamed]))
"""


def test_a_script_runs_on_every_host_and_each_gets_the_results(tmp_path):
    model, prompts = quantized.FOLDER / "awq-experts", random_prompts(11, 4, vocab_size=50)
    options = {"dtype": "float32", "skip_tokenizer_init": True, **LIMITS}
    config = json.loads((model / "config.json").read_text())
    shapes = {
        "self_attn.k_proj": (
            config["num_key_value_heads"] * config["head_dim"],
            config["hidden_size"],
        )
    }
    adapter = write_adapter(tmp_path, 0, shapes=shapes, layers=1)
    # As on GKE, where only the port differs from its default.
    slice_options = options | {"coordinator_address": free_address()}
    command = [sys.executable, "-c", ON_LOOPBACK + SCRIPT, model]
    command += map(json.dumps, (slice_options, prompts, str(tmp_path)))
    variables = {**os.environ, **HOST_VARIABLES, "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            own = variables | {"TPU_WORKER_ID": rank}
            processes.append(subprocess.Popen(command, env=own, stdout=subprocess.PIPE, text=True))
            stack.callback(processes[-1].kill)
        with LLM(model, enable_lora=True, **options) as llm:
            expected = tokens_of(generate(llm, prompts, seeded(2, 6)))
            again = [*({"prompt_token_ids": [token] * 11} for token in range(3, 7)), prompts[0]]
            adapters, params = [*[None] * 5, adapter], seeded(2, 40, allowed_token_ids=[7, 8])
            expected += tokens_of(llm.generate([*again, prompts[0]], params, lora_request=adapters))
            assert expected[-1] != expected[-2]
        for process in processes:
            output, _ = process.communicate(timeout=PATIENCE)
            assert process.returncode == 0
            assert json.loads(output.split("tokens ")[1]) == [*expected, expected[0]]
