"""A trainer in another process sleeps, wakes and reloads the server."""

import grpc
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_engine import AsyncLLM, InvalidInputError
from jax_engine.serving.core.options import ServerOptions
from tests.serving.harness import serving
from tests.support.helpers import SMALL_LIMITS, first_output, greedy, small_llm
from tests.support.tiny_models import edit_tensors, write_model

ASK = {"prompt": "The dog", "temperature": 0, "max_tokens": 8, "ignore_eos": True}
KEY = {"Authorization": "Bearer k"}


def test_weights_change_over_both_protocols(tiny_model, tmp_path, llm):
    folder = tmp_path / "weights"
    new = edit_tensors(
        write_model(folder / "new"), lambda x: np.negative(y := x["lm_head.weight"], out=y)
    )
    (folder / "head").mkdir()
    (folder / "empty").mkdir()
    (folder / "link").symlink_to(tiny_model)
    kernel = load_file(tiny_model / "model.safetensors")["lm_head.weight"].T.copy()
    save_file({"lm_head.kernel": kernel}, folder / "head/model.safetensors")
    before, after = (first_output(x, ASK["prompt"], greedy(8)).text for x in (llm, small_llm(new)))
    assert before != after
    engine = AsyncLLM(tiny_model, **SMALL_LIMITS)
    with serving(engine, weights_dir=str(folder), api_key=["k"]) as server:

        def status(path, body=None):
            return server.fetch(path, body or {}, **KEY)[0]

        def text():
            return "".join(each.text for each in server.client.generate(ASK["prompt"], greedy(8)))

        assert [server.fetch(x, {})[0] for x in ("/sleep", "/wake_up", "/reload_weights")] == [
            401
        ] * 3
        for path in ("link", "..", str(tiny_model), "empty", "head"):
            assert status("/reload_weights", {"path": path}) == 400
        assert (status("/sleep?level=3"), text()) == (400, before)
        assert status("/sleep?level=2") == 200
        assert server.client.get_model().is_sleeping
        assert (status("/v1/completions", ASK), server.fetch("/health")[0]) == (503, 200)
        assert status("/wake_up") == 412
        assert (status("/reload_weights", {"path": "new"}), status("/wake_up")) == (200, 200)
        assert text() == after

        assert server.client.sleep().is_sleeping
        assert "true" in server.fetch("/is_sleeping", **KEY)[-1]
        with pytest.raises(grpc.RpcError, match="asleep"):
            text()
        server.client.reload_weights("head", mapping="flax")
        assert not server.client.wake_up().is_sleeping
        assert text() == before
    engine.close()


def test_they_need_the_flag_and_the_flag_needs_a_key(served):
    for path in ("/sleep", "/wake_up", "/reload_weights"):
        assert served.fetch(path, {"path": "."})[0] == 404
    with pytest.raises(InvalidInputError, match="--weights-dir needs --api-key"):
        ServerOptions(weights_dir=".")
