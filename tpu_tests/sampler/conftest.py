import pytest

from tests.support.helpers import small_llm


@pytest.fixture(scope="session")
def llm_in_mode(tiny_model):
    """An engine for each `logprobs_mode`, which can report the whole vocabulary."""
    engines = {}

    def get(mode):
        if mode not in engines:
            engines[mode] = small_llm(
                tiny_model, logprobs_mode=mode, max_logprobs=-1, max_num_seqs=16
            )
        return engines[mode]

    yield get
    for engine in engines.values():
        engine.close()
