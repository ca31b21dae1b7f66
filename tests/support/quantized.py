"""The tiny quantized checkpoints that `scripts/make_fixtures` has their makers' libraries write."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_engine.models_flax.params.specs import MatrixSpec
from tests.support.helpers import generate, greedy, small_llm

FOLDER = Path(__file__).parents[1] / "fixtures/quantized"
NAMES = sorted(path.name for path in FOLDER.iterdir())


def cases(*names):
    """Pickles need torch."""
    oracle = [pytest.mark.oracle]
    return [pytest.param(n, marks=oracle * n.endswith("pickled")) for n in names or NAMES]


def copy_of(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


def logits_llm(folder, **options):
    settings = {"dtype": "float32", "logprobs_mode": "raw_logits", "max_logprobs": -1}
    return small_llm(folder, skip_tokenizer_init=True, **settings | options)


def logits_of(llm, ids):
    """[positions, vocab]. The last id is only a target, so no step needs the sampler's scores."""
    prompt = {"prompt_token_ids": [*map(int, ids), 0]}
    [result] = generate(llm, prompt, greedy(1, prompt_logprobs=-1))
    return logits_in(result)


def logits_in(result):
    return np.array([[e[token].logprob for token in sorted(e)] for e in result.prompt_logprobs[1:]])


def expected_of(name):
    """Token ids, and the logits of the model as its makers' library dequantizes it."""
    with np.load(FOLDER / name / "expected.npz") as saved:
        return saved["ids"], saved["logits"]


def assert_matches_its_makers(name, folder=None, **options):
    ids, expected = expected_of(name)
    with logits_llm(folder or FOLDER / name, **options) as llm:
        np.testing.assert_allclose(logits_of(llm, ids), expected, atol=1e-4, rtol=0)
        return llm


def layer_matrices(model):
    params = jax.tree.leaves([stack.layer for stack in model.stacks])
    return [param for param in params if isinstance(param, MatrixSpec)]
