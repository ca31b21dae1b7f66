from tests.support.environment import use_the_accelerator_if_any
from tests.support.fixtures import _shared_llm, llm, tiny_model  # noqa: F401

use_the_accelerator_if_any()
