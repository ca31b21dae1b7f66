"""What an operator sees: the log, the metrics, the headers and the profiler's trace."""

import gzip
import logging
import re

import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2

import jax_engine
from tests.serving.harness import failing, generate_request, paced, serving
from tests.serving.replies import AGENT_TEMPLATE
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("serving")
TEN_TOKENS = {"prompt": list(range(3, 43)), "max_tokens": 10, "ignore_eos": True}


def test_the_log_tells_of_the_engine_and_its_load(engine, caplog):
    caplog.set_level(logging.INFO, "jax_engine")
    with serving(engine, chat_template=AGENT_TEMPLATE, log_stats_interval=0.02) as served:
        served.post("/v1/completions", **TEN_TOKENS)
        eventually(lambda: served.post("/v1/completions", **TEN_TOKENS) and "80.0%" in caplog.text)
    for line in (
        r"devices: 1 x cpu in use, 3 idle",
        r"dtype: float32, attention: .+, matmul: .+",
        rf"KV cache: [0-9.]+ MiB on each device, {engine.memory_plan.kv_pool_tokens:,} tokens",
        r"tool call parser: hermes, reasoning parser: none \(qwen3 suits this model\)",
        r"generation: [1-9][0-9.]+ tokens/s, running: \d, waiting: \d, .* hit rate: 80.0%",
    ):
        assert re.search(line, caplog.text), line


def test_version_ping_and_request_ids(for_agents):
    assert for_agents.fetch("/ping") == for_agents.fetch("/ping", {}) == (200, "")
    assert jax_engine.__version__ in for_agents.fetch("/version", authorization="Bearer a")[1]

    def answered(**headers):
        with for_agents.open("/v1/completions", {}, **headers) as response:
            return response.headers["x-request-id"]

    assert answered(**{"x-request-id": "mine-1"}) == "mine-1"
    assert len({answered(), answered(), answered(**{"x-request-id": "a" * 999})}) == 3
    assert len(answered(**{"x-request-id": "a" * 999})) == 32


def test_cors_is_off_unless_the_origin_is_listed(engine, served):
    def allowed(server, origin):
        asked = {"origin": origin, "access-control-request-method": "POST"}
        with server.open("/v1/completions", method="OPTIONS", **asked) as response:
            return response.headers["access-control-allow-origin"]

    page = "http://127.0.0.1:5173"
    with serving(engine, allowed_origins=[f'["{page}"]'], api_key=["a"]) as open_to_one:
        assert (allowed(open_to_one, page), allowed(open_to_one, page + "0")) == (page, None)
    assert allowed(served, page) is None


def test_the_queue_is_reported_in_tokens_and_in_time(engine):
    def waits():
        return [served.metric(f"vllm:request_queue_time_seconds_{x}") for x in ("count", "sum")]

    with serving(engine) as served:
        served.post("/v1/completions", **TEN_TOKENS)
        count, seconds = waits()
        with paced(engine):
            busy = served.vllm.Generate(generate_request("a", n=4, max_tokens=200, ignore_eos=True))
            eventually(lambda: engine.stats.running == 4)
            queued = served.vllm.Generate(generate_request([*range(3, 53)], n=2, max_tokens=2))
            # Two of its blocks are cached, and its two samples share the rest.
            eventually(
                lambda: (
                    served.vllm.GetLoads(pb.GetLoadsRequest()).loads[0].num_waiting_uncached_tokens
                    == 18
                )
            )
            busy.cancel()
            list(queued)
        assert (waits()[0], waits()[1] > seconds + 0.1) == (count + 6, True)
        assert served.metric("vllm:request_time_per_output_token_seconds_count") >= 3


def test_the_profiler_needs_its_flag_and_the_key_and_names_what_ran(engine, served, tmp_path):
    assert served.refusal("/start_profile", b"") == (501, "profiling needs --profiler-dir")
    key = {"x-api-key": "a"}
    with serving(engine, profiler_dir=str(tmp_path), api_key=["a"]) as own:
        assert own.refusal("/start_profile", b"")[0] == 401
        form = {"content-type": "application/x-www-form-urlencoded"}
        assert own.refusal("/start_profile", b"", origin="null", **form, **key)[0] == 415
        assert own.refusal("/stop_profile", b"", **key)[0] == 409
        assert own.fetch("/start_profile", b"", **form, **key)[0] == 200
        own.post("/v1/completions", **TEN_TOKENS)
        with failing("UNIMPLEMENTED", "output_dir"):
            own.vllm.StartProfile(
                common_pb2.StartProfileRequest(output_dir="x"), metadata=[*key.items()]
            )
        assert own.vllm.StopProfile(
            common_pb2.StopProfileRequest(), metadata=[*key.items()]
        ).success
    [events], [planes] = tmp_path.rglob("*.trace.json.gz"), tmp_path.rglob("*.xplane.pb")
    assert b'"step_num"' in gzip.decompress(events.read_bytes())
    for name in (b"jit_forward_", b"layers_0_to_", b"/attention/", b"/down_proj_matmul/"):
        assert name in planes.read_bytes(), name
