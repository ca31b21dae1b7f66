"""The logit processors once more, in NumPy and float64, one row at a time and by sorting."""

import numpy as np
from scipy.special import softmax

from tests.support.tiny_models import EOS


def process(raw, params, prompt, output, tokenizer=None):
    logits = np.array(raw, np.float64)
    if params.allowed_token_ids:
        logits[np.setdiff1d(np.arange(len(logits)), params.allowed_token_ids)] = -np.inf
    for *prefix, last in bad_word_ids(params, tokenizer):
        if not prefix or output[-len(prefix) :] == prefix:
            logits[last] = -np.inf
    if len(output) < params.min_tokens:
        logits[[EOS, *(params.stop_token_ids or [])]] = -np.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token in set(output):
        logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    if params.temperature == 0:
        return logits

    logits /= params.temperature
    logits[softmax(logits) < params.min_p * softmax(logits).max()] = -np.inf
    order = np.argsort(-logits)
    if params.top_k > 0:
        logits[order[params.top_k :]] = -np.inf
    if params.top_p < 1:
        ranked = softmax(logits)[order]
        logits[order[np.cumsum(ranked) - ranked >= params.top_p]] = -np.inf
    return logits


def bad_word_ids(params, tokenizer):
    texts = [text for word in params.bad_words or [] for text in (word, " " + word)]
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]
