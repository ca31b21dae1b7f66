import pytest

from tests.support.environment import compile_quickly, use_virtual_cpus
from tests.support.exhaustive import pytest_itemcollected  # noqa: F401
from tests.support.fixtures import (  # noqa: F401
    _shared_llm,
    default_compiler,
    llm,
    pytest_runtest_setup,
    tiny_model,
)

use_virtual_cpus()
compile_quickly()


@pytest.fixture
def no_races(capfd):
    """Older interpreters only print a race."""
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out
