import pytest

from tests.support.environment import use_virtual_cpus
from tests.support.exhaustive import pytest_itemcollected  # noqa: F401
from tests.support.fixtures import _shared_llm, llm, pytest_runtest_setup, tiny_model  # noqa: F401

use_virtual_cpus()


@pytest.fixture
def no_races(capfd):
    """Older interpreters only print a race."""
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out
