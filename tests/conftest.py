import pytest

from tests.support.environment import (
    collect_rarely,
    compile_quickly,
    pass_numpy_to_callbacks,
    reuse_mlir_contexts,
    use_virtual_cpus,
)
from tests.support.exhaustive import pytest_itemcollected  # noqa: F401
from tests.support.fixtures import (  # noqa: F401
    _freeze_survivors,
    _shared_llm,
    default_compiler,
    few_buckets,
    llm,
    pytest_runtest_setup,
    tiny_model,
)

use_virtual_cpus()
compile_quickly()
collect_rarely()


def pytest_collection_finish():
    pass_numpy_to_callbacks()
    reuse_mlir_contexts()


@pytest.fixture(autouse=True)
def _compile_little(few_buckets):  # noqa: F811
    pass


@pytest.fixture
def no_races(capfd):
    """Older interpreters only print a race."""
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out
