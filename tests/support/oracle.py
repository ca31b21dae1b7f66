"""transformers on torch, as the oracle. Tests that use it are marked `oracle`."""

import numpy as np


def load(model, dtype="float32"):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()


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

    tokens, inputs, cache = [], ids, None
    with torch.no_grad():
        for _ in range(count):
            out = network(torch.tensor([inputs]), past_key_values=cache, use_cache=True)
            tokens.append(int(out.logits[0, -1].argmax()))
            inputs, cache = tokens[-1:], out.past_key_values
    return tokens
