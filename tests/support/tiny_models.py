"""Writes tiny random Llama checkpoints, with real tokenizers, and needs no torch."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

BOS, EOS, TOOL = 0, 1, 2
SPECIAL_TOKENS = ["<s>", "</s>", "<tool>"]
VOCAB_SIZE = 410  # More than the tokenizer has, and no multiple of anything that a kernel likes.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 3,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "float32",
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools: {{ tools[0].function.name }}\n{% endif %}{{ preamble }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps in the sun.",
    "user: What is the capital of France? assistant: The capital of France is Paris.",
    "สวัสดีครับ ภาษาไทย สวัสดี ครับ 🙂 🙂🙂 naïve café 日本語",
] * 3


def byte_level_tokenizer():
    """GPT-2's kind. Its merges make tokens that hold parts of two characters."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        max_token_length=5,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return _with_bos(tokenizer)


def sentencepiece_tokenizer():
    """Llama 2's kind: ▁ for a space, one added in front, and byte tokens for what it lacks."""
    merges = [
        ("▁", "t"),
        ("h", "e"),
        ("▁t", "he"),
        ("▁", "d"),
        ("o", "g"),
        ("▁d", "og"),
        ("▁", "▁"),
    ]
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz.,é", *map("".join, merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return _with_bos(tokenizer)


def write_tokenizer(folder, tokenizer):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps({**settings, "chat_template": CHAT_TEMPLATE})
    )
    return folder


def write_model(folder, *, shards=1, **overrides):
    config = {**CONFIG, **overrides}
    write_tokenizer(folder, byte_level_tokenizer())
    (folder / "config.json").write_text(json.dumps(config))
    dtype = ml_dtypes.bfloat16 if config["torch_dtype"] == "bfloat16" else config["torch_dtype"]
    tensors = {name: values.astype(dtype) for name, values in _random_tensors(config).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        own = {name: values for name, values in tensors.items() if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    return folder


def edit_tensors(folder, edit):
    """Calls `edit` with the dictionary of tensors, and saves the result."""
    tensors = {
        name: values.copy() for name, values in load_file(folder / "model.safetensors").items()
    }
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _with_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def _random_tensors(config):
    rng = np.random.default_rng(0)
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    query, key = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    tensors = {}

    def linear(name, outputs, inputs, *, bias=False, gain=1.0):
        tensors[f"{name}.weight"] = rng.normal(0, gain * inputs**-0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def norm(name):
        tensors[f"{name}.weight"] = rng.normal(1, 0.2, hidden)

    linear("model.embed_tokens", vocab, hidden, gain=2)
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocab, hidden, gain=2)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        norm(f"{prefix}.input_layernorm")
        norm(f"{prefix}.post_attention_layernorm")
        for name, shape in {
            "q": (query, hidden),
            "k": (key, hidden),
            "v": (key, hidden),
            "o": (hidden, query),
        }.items():
            linear(
                f"{prefix}.self_attn.{name}_proj",
                *shape,
                bias=config.get("attention_bias"),
                gain=1.3,
            )
        for name, shape in {
            "gate": (mlp, hidden),
            "up": (mlp, hidden),
            "down": (hidden, mlp),
        }.items():
            linear(f"{prefix}.mlp.{name}_proj", *shape, bias=config.get("mlp_bias"))
    return tensors


def write_any_model(folder, config):
    """A float32 checkpoint of any family, with no tokenizer."""
    from jax_engine.loaders.mapping import expected_tensors
    from jax_engine.models_flax.registry import by_model_type, read_spec

    rng, tensors = np.random.default_rng(0), {}
    for name, source in expected_tensors(read_spec(by_model_type(config))).items():
        shape = source.stored or source.shape[:: -1 if source.form == "transposed" else 1]
        mean, spread = (0, source.shape[1] ** -0.5) if len(shape) == 2 else ("norm" in name, 0.2)
        tensors[name] = rng.normal(mean, spread, shape).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
