"""The config.json that describes what one of Tunix's models computes."""

from typing import Any

from jax_engine.errors import ModelError

# Tunix's Llama 3 and Qwen 3 rotate with this, whatever their configs say, and with no scaling.
_FIXED_THETA = 1e6


def config_of(actor: Any) -> dict[str, Any]:
    families = {"Llama3": _llama, "Qwen2": _qwen2, "Qwen3": _qwen3, "Gemma3": _gemma3}
    known = [kind.__name__ for kind in type(actor).__mro__ if kind.__name__ in families]
    if not known:
        raise ModelError(
            f"the actor is a {type(actor).__name__}, and only Tunix's {', '.join(families)} are "
            "supported"
        )
    own = actor.config
    return {
        "num_hidden_layers": own.num_layers,
        "hidden_size": own.embed_dim,
        "intermediate_size": own.hidden_dim,
        "num_attention_heads": own.num_heads,
        "num_key_value_heads": own.num_kv_heads,
        "head_dim": own.head_dim,
        "max_position_embeddings": 2**20,  # Tunix sets no limit.
        **families[known[0]](own),
    }


def _llama(own: Any) -> dict[str, Any]:
    return _plain(own, "llama", _FIXED_THETA, is_tied=own.weight_tying)


def _qwen2(own: Any) -> dict[str, Any]:
    return _plain(own, "qwen2", own.rope_theta, is_tied=own.use_tied_embedding)


def _qwen3(own: Any) -> dict[str, Any]:
    config = _plain(own, "qwen3", _FIXED_THETA, is_tied=own.use_tied_embedding)
    if own.num_experts is None:
        return config
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": own.num_experts,
        "num_experts_per_tok": own.num_experts_per_tok,
        "moe_intermediate_size": own.hidden_dim,
        "norm_topk_prob": True,
    }


def _plain(own: Any, model_type: str, theta: float, *, is_tied: bool) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": own.vocab_size,
        "rms_norm_eps": own.norm_eps,
        "rope_theta": theta,
        "tie_word_embeddings": is_tied,
    }


def _gemma3(own: Any) -> dict[str, Any]:
    is_by_head = own.query_pre_attn_norm.name == "BY_ONE_OVER_SQRT_HEAD_DIM"
    ropes = {
        "sliding_attention": (own.local_base_frequency, own.local_scale_factor),
        "full_attention": (own.global_base_frequency, own.global_scale_factor),
    }
    return {
        "model_type": "gemma3_text",
        "vocab_size": own.num_embed,
        "sliding_window": own.sliding_window_size,
        "query_pre_attn_scalar": own.head_dim if is_by_head else own.embed_dim // own.num_heads,
        "rope_parameters": {
            kind: {"rope_type": "linear", "rope_theta": theta, "factor": factor}
            for kind, (theta, factor) in ropes.items()
        },
    }
