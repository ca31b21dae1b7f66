"""Tiny checkpoints of draft heads, and what they should compute."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support import families, tiny_models

DRAFT_VOCAB = 300


def write_eagle3(folder, target=tiny_models.CONFIG, *, speculators=False, **changes):
    """Random weights, as the authors' code saves them, or as the speculators library does."""
    rng, hidden, vocab = np.random.default_rng(1), target["hidden_size"], target["vocab_size"]
    config = {**tiny_models.CONFIG, "hidden_size": hidden, "vocab_size": vocab, "head_dim": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    size, layer = min(DRAFT_VOCAB, vocab - 9), "layers.0." if speculators else "midlayer."
    shapes = {"fc": (hidden, 3 * hidden), "lm_head": (size, hidden), "norm": (hidden,)}
    for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm"):
        shapes[layer + name] = (hidden,)
    for name, shape in {
        "q": (32, 2 * hidden),
        "k": (16, 2 * hidden),
        "v": (16, 2 * hidden),
    }.items():
        shapes[f"{layer}self_attn.{name}_proj"] = shape
    shapes[f"{layer}self_attn.o_proj"] = hidden, 32
    for name, shape in {"gate": (107, hidden), "up": (107, hidden), "down": (hidden, 107)}.items():
        shapes[f"{layer}mlp.{name}_proj"] = shape
    own = {"draft_vocab_size": size}
    if speculators:
        shapes["embed_tokens"] = vocab, hidden
        own |= {"speculators_model_type": "eagle3", "norm_before_residual": True}
        config = {"transformer_layer_config": config, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    ids = np.sort(rng.choice(vocab, size, replace=False))
    tensors |= {"d2t": ids - np.arange(size), "t2d": np.isin(np.arange(vocab), ids)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | own | changes))
    return folder


class Eagle3Reference:
    """EAGLE-3 from transformers' Llama blocks, wired as its paper and its authors' code have it."""

    def __init__(self, folder, network):
        import torch
        from safetensors.torch import load_file
        from transformers.models.llama import modeling_llama as llama

        self.settings = json.loads((folder / "config.json").read_text())
        config = llama.LlamaConfig(**self.settings.get("transformer_layer_config", self.settings))
        config._attn_implementation = "eager"
        saved = load_file(folder / "model.safetensors")
        self.saved = {name.replace("midlayer.", "layers.0."): each for name, each in saved.items()}
        self.network, self.rotary = network, llama.LlamaRotaryEmbedding(config)
        self.layer, self.eps = llama.LlamaDecoderLayer(config, 0), config.rms_norm_eps
        for name, parameter in self.layer.named_parameters():
            parameter.data = self.saved[f"layers.0.{name}"]
        self.vocab_ids = torch.arange(len(saved["d2t"])) + saved["d2t"]

    def from_target(self, ids):
        import torch

        states = self.network(ids, output_hidden_states=True).hidden_states
        count = len(states) - 1
        taps = self.settings.get("eagle_aux_hidden_state_layer_ids", [2, count // 2, count - 3])
        return torch.cat([states[each] for each in taps], -1) @ self.saved["fc.weight"].T

    def __call__(self, ids, hidden):
        """The hidden states, and the last one's logits."""
        import torch

        def norm(x, name):
            return torch.nn.functional.rms_norm(x, x.shape[-1:], self.saved[name], self.eps)

        table = self.saved.get("embed_tokens.weight", self.network.get_input_embeddings().weight)
        layer, count = self.layer, ids.shape[1]
        normed = norm(hidden, "layers.0.hidden_norm.weight")
        attended, _ = layer.self_attn(
            torch.cat([layer.input_layernorm(table[ids]), normed], -1),
            position_embeddings=self.rotary(hidden, torch.arange(count)[None]),
            attention_mask=torch.full((count, count), -torch.inf).triu(1)[None, None],
        )
        x = attended + (normed if self.settings.get("norm_before_residual") else hidden)
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((len(table),), -1e9)
        logits[self.vocab_ids] = self.saved["lm_head.weight"] @ norm(x[0, -1], "norm.weight")
        return x, logits


class MtpReference:
    """Saves a random model with transformers' own MTP module, under the published names."""

    def __init__(self, folder, case):
        import torch
        from transformers.modeling_layers import MtpModel

        config, is_qwen = families.config_of(case), case.startswith("qwen")
        count = config["num_hidden_layers"]
        extra = {"num_mtp_layers": 1} | ({"mtp_layer_types": ["full_attention"]} if is_qwen else {})
        self.network = families.random_network(config | extra)
        self.network.save_pretrained(folder)
        self.module = MtpModel(self.network, 1).eval()
        head, prefix = self.module.layers[0], "mtp." if is_qwen else f"model.layers.{count}."
        head.mtp_block.mlp = type(last := self.network.model.layers[-1].mlp)(self.network.config)
        assert type(head.mtp_block.mlp) is type(last)
        names = {"mtp_block.": "", "post_norm": "shared_head.norm"}
        if is_qwen:
            names = {"mtp_block": "layers.0", "post_norm": "norm", "eh_proj": "fc"}
            names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        tensors = {}
        if not is_qwen:  # As DeepSeek's files have them.
            copy = self.network.lm_head.weight.detach().numpy()
            tensors = {
                f"{prefix}{name}.weight": copy for name in ("embed_tokens", "shared_head.head")
            }
        for name, values in head.state_dict().items():
            is_gain = values.ndim == 1 and not (is_qwen or name.endswith("bias"))
            values.normal_(
                is_gain, values.shape[-1] ** -0.5, generator=torch.manual_seed(len(name))
            )
            old = next((each for each in names if name.startswith(each)), "")
            tensors[prefix + names.get(old, "") + name.removeprefix(old)] = values.numpy()
        tiny_models.edit_tensors(folder, lambda saved: saved.update(tensors))

    def from_target(self, ids):
        return self.network(ids, output_hidden_states=True).hidden_states[-1]

    def __call__(self, ids, hidden):
        import torch

        positions = torch.arange(1, ids.shape[1] + 1)[None]
        hidden = self.module.forward_layer(0, hidden, positions, None, input_ids=ids)
        return hidden, self.network.lm_head(hidden[0, -1])


def draft_logits(reference, ids, drafts):
    """[drafts + 1, vocab]: what a head predicts after `ids`, and then after each of its drafts."""
    import torch

    with torch.no_grad():
        hidden, rows = reference.from_target(torch.tensor([ids[:-1]])), []
        for depth in range(len(drafts) + 1):
            out, logits = reference(torch.tensor([[*ids[1:], *drafts[:depth]]]), hidden)
            hidden = torch.cat([hidden, out[:, -1:]], 1)
            rows.append(logits.numpy())
    return np.array(rows)
