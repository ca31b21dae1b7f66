"""transformers on torch, as the oracle. Tests that use it are marked `oracle`."""

import numpy as np


def load(model, dtype="float32"):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()


def logits(network, ids):
    """[positions, vocab]"""
    import torch

    with torch.no_grad():
        return network(torch.tensor([ids])).logits[0].numpy()


def largest_error(network, result):
    """Of a result whose log-probabilities are every token's raw logits."""
    errors = []
    for output in result.outputs:
        ids = result.prompt_token_ids
        expected = logits(network, ids + output.token_ids)[len(ids) - 1 : -1]
        ours = [[entry[token].logprob for token in sorted(entry)] for entry in output.logprobs]
        errors.append(abs(ours - expected).max())
    return max(errors)


def logprobs(network, ids):
    """[positions, vocab]"""
    import torch

    with torch.no_grad():
        return network(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()


def prompt_logprobs(network, ids):
    return logprobs(network, ids)[np.arange(len(ids) - 1), ids[1:]]


def greedy_tokens(network, ids, count):
    """Goes on past the end-of-text token."""
    import torch

    inputs = torch.tensor([ids])
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    whole = network.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)
    return whole[0, len(ids) :].tolist()
