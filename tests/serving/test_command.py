"""`jax-engine serve` as a process, with a real model, and with an engine that hangs."""

import signal

import pytest

from jax_engine import LLM, SamplingParams
from tests.serving.harness import Command, generate_request
from tests.support.helpers import REAL_MODEL, generate
from tests.support.waiting import PATIENCE

FREE_PORTS = ("--port=0", "--grpc-port=0")
LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 256}
QUESTION = [{"role": "user", "content": "Name a secret fruit."}]
HANG = (
    "import time, jax_engine.runner.runner as runner;"
    "runner.ModelRunner.start = lambda *_: time.sleep(10**6)"
)


@pytest.mark.hub
def test_real_clients_get_the_tokens_of_llm(tmp_path):
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    settings = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 3}]
    words = REAL_MODEL, "--dtype=float32", *flags, *FREE_PORTS
    with Command(tmp_path / "log", *words, JAX_ENGINE_API_KEY="key") as command:
        with LLM(REAL_MODEL, dtype="float32", **LIMITS) as llm:
            params = [SamplingParams(max_tokens=16, **fields) for fields in settings]
            texts = generate(llm, ["The capital of France is"] * 2, params)
            chats = llm.chat([QUESTION] * 2, params, use_tqdm=False)
        command.wait_for("jax-engine: ready")
        with command.endpoints("key") as served:
            for fields, text, chat in zip(settings, texts, chats, strict=True):
                request = {"model": REAL_MODEL, "max_tokens": 16, **fields}
                request["extra_body"] = {"return_token_ids": True}
                [choice] = served.openai.completions.create(prompt=text.prompt, **request).choices
                assert (choice.token_ids, choice.text) == (
                    text.outputs[0].token_ids,
                    text.outputs[0].text,
                )
                stream = served.openai.chat.completions.create(
                    messages=QUESTION, stream=True, **request
                )
                tokens = [token for chunk in stream for token in chunk.choices[0].token_ids]
                assert tokens == chat.outputs[0].token_ids
                call = served.vllm.Generate(
                    generate_request(chat.prompt_token_ids, stream=True, max_tokens=16, **fields),
                    metadata=[("authorization", "Bearer key")],
                )
                assert [token for each in call for token in each.chunk.token_ids] == tokens

            open_call = served.client.generate("One,", SamplingParams(min_tokens=16))
            tokens = list(next(open_call).token_ids)
            command.process.send_signal(signal.SIGTERM)
            assert len(tokens) + sum(len(chunk.token_ids) for chunk in open_call) == 16
        assert command.process.wait(PATIENCE) == 0
        assert "secret" not in command.log


def test_a_stuck_step_ends_the_process(tiny_model, tmp_path):
    words = tiny_model, "--enforce-eager", "--step-timeout=0.2", *FREE_PORTS
    with Command(tmp_path / "log", *words, prelude=HANG) as command, command.endpoints() as served:
        command.wait_for("jax-engine: ready")
        status, cause = served.refusal("/v1/completions", {"prompt": "a"})
        assert (status, command.process.wait(PATIENCE)) == (503, 1)
        assert "stuck" in cause
        assert command.log.endswith(f"jax-engine: error: {cause}\n")
