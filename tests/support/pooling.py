"""Tiny pooling models that transformers saves, and their expected outputs."""

import json

import numpy as np

from tests.support import families
from tests.support.tiny_models import VOCAB_SIZE, byte_level_tokenizer, write_tokenizer

ENCODER = {**families.SIZES, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 70}
del ENCODER["num_key_value_heads"]


def decoder_config(case, **changes):
    return {**families.config_of(case), "vocab_size": VOCAB_SIZE, **changes}


def write_network(folder, config, kind):
    network = families.random_network(config, kind)
    network.save_pretrained(write_tokenizer(folder, byte_level_tokenizer()))
    return network


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run(network, prompt, field):
    import torch

    with torch.no_grad():
        return network(torch.tensor([prompt["prompt_token_ids"]]))[field][0].numpy()


def data_of(results):
    assert all(result.finished and result.error is None for result in results)
    return [result.outputs.data for result in results]


def assert_close(results, expected, atol=1e-4):
    for data, wanted in zip(data_of(results), expected, strict=True):
        assert (data.shape, data.dtype) == (np.shape(wanted), np.float32)
        np.testing.assert_allclose(data, wanted, atol=atol, rtol=0)


def softmax(logits):
    weights = np.exp(logits)
    return weights / weights.sum(axis=-1, keepdims=True)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
