import pytest

from jax_engine import AsyncLLM
from tests.serving.harness import serving
from tests.serving.replies import AGENT_TEMPLATE
from tests.support import tiny_models
from tests.support.helpers import SMALL_LIMITS
from tests.support.waiting import eventually

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    """The weights of the `llm` fixture. Four of its spare tokens are the markers that Qwen has."""
    folder = tiny_models.write_model(tmp_path_factory.mktemp("served"))
    tokenizer = tiny_models.byte_level_tokenizer()
    tokenizer.add_tokens(MARKERS)
    tiny_models.write_tokenizer(folder, tokenizer)
    llm = AsyncLLM(folder, **SMALL_LIMITS)
    yield llm
    llm.close()


@pytest.fixture(scope="session")
def _plain_server(engine):
    with serving(engine) as served:
        yield served


@pytest.fixture
def served(engine, _plain_server):
    """A server with the default options. A test must leave no request open, and no page held."""
    yield _plain_server
    eventually(lambda: not (_plain_server.service.handles or engine.stats.used_pages))


@pytest.fixture(scope="session")
def _agent_server(engine):
    options = {"chat_template": AGENT_TEMPLATE, "reasoning_parser": "auto", "api_key": ["a", "b"]}
    with serving(engine, **options) as served:
        yield served


@pytest.fixture
def for_agents(engine, _agent_server):
    """Likewise, for a model that reasons and calls tools. Its keys are "a" and "b"."""
    yield _agent_server
    eventually(lambda: not (_agent_server.service.handles or engine.stats.used_pages))
