"""A tiny config for each family, and transformers' random model of it."""

SIZES = {
    "vocab_size": 130,
    "hidden_size": 48,
    "intermediate_size": 76,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
WINDOW = {"sliding_window": 11}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
GEMMA = {**WINDOW, "head_dim": 16, "query_pre_attn_scalar": 10}
GEMMA4 = {
    **WINDOW,
    "head_dim": 8,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 130,
    "final_logit_softcapping": 4.0,
}
DELTA_NET = {
    "head_dim": 16,
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12},
}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 28}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
LATENT = {
    **ROUTED,
    **{"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10},
    **{"num_attention_heads": 5, "num_key_value_heads": 5, "rms_norm_eps": 0.01},
}
PAIRS = ["sliding_attention", "full_attention"]


def longrope(pairs, original):
    factors = {
        "short_factor": [1 + pair / 4 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    return {
        "rope_scaling": {"type": "longrope", **factors},
        "original_max_position_embeddings": original,
    }


# Each case's model_type, and how its config.json differs from SIZES. Keys are in the old spelling.
CASES = {
    "llama yarn": ("llama", {"rope_scaling": YARN, "head_dim": 32}),
    "llama yarn, every setting": (
        "llama",
        {
            "head_dim": 32,
            "rope_theta": 100.0,
            "rope_scaling": {
                **YARN,
                **{"beta_fast": 3, "beta_slow": 0.5, "truncate": False},
                **{"mscale": 2.0, "mscale_all_dim": 0.7},
            },
        },
    ),
    "mistral": ("mistral", {**WINDOW, "head_dim": 12}),
    "mixtral": ("mixtral", {**WINDOW, "num_local_experts": 4}),
    "qwen2": ("qwen2", {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**WINDOW, "head_dim": 16, "tie_word_embeddings": True}),
    "qwen3 moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3 moe, every other layer": (
        "qwen3_moe",
        {
            **EXPERTS,
            **WINDOW,
            "use_sliding_window": True,
            "decoder_sparse_step": 2,
            "num_hidden_layers": 4,
        },
    ),
    "gemma 2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma 3": (
        "gemma3_text",
        {
            **GEMMA,
            "sliding_window_pattern": 2,
            "rope_theta": 900.0,
            "rope_local_base_freq": 30.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma 4, shared keys": (
        "gemma4_text",
        {
            **GEMMA4,
            "num_hidden_layers": 8,
            "layer_types": PAIRS * 4,
            "num_kv_shared_layers": 4,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma 4, experts": (
        "gemma4_text",
        {
            **GEMMA4,
            **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
            **{"moe_intermediate_size": 20, "hidden_size_per_layer_input": 0},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
            "layer_types": ["sliding_attention", *PAIRS],
        },
    ),
    "gemma 4 unified": (
        "gemma4_unified_text",
        {
            **WINDOW,
            "head_dim": 8,
            "global_head_dim": 16,
            "num_hidden_layers": 2,
            "layer_types": PAIRS,
        },
    ),
    "phi-3": ("phi3", {**WINDOW, **longrope(4, 16)}),
    "phi-4-mini": ("phi3", {"partial_rotary_factor": 0.75, **longrope(3, 100)}),
    "gpt-2": ("gpt2", {"n_inner": 76}),
}
# These are also tested across chunks, prefix hits and preemption.
SCHEDULED_CASES = {
    "qwen3.5": ("qwen3_5_text", {**DELTA_NET, "attention_bias": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", {**DELTA_NET, **SHARED, "linear_conv_kernel_dim": 3}),
    "qwen3-next": ("qwen3_next", {**DELTA_NET, **SHARED, "norm_topk_prob": False}),
    "gpt-oss": (
        "gpt_oss",
        {**WINDOW, "head_dim": 16, "num_local_experts": 6, "swiglu_limit": 1.0},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {
            **LATENT,
            **{"q_lora_rank": 20, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1},
            "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "glm-4 lite": (
        "glm4_moe_lite",
        {
            **LATENT,
            **{"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
            **{"n_shared_experts": 2, "mlp_layer_types": ["sparse"] * 3},
        },
    ),
    "glm-4 moe": ("glm4_moe", {**ROUTED, "use_qk_norm": True, "attention_bias": True}),
    "ministral": ("ministral", {**WINDOW, "head_dim": 12, "layer_types": [*PAIRS, PAIRS[0]]}),
    "ministral 3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": {**YARN, "rope_theta": 100.0, "llama_4_scaling_beta": 0.5},
        },
    ),
    "smollm3": ("smollm3", {**WINDOW, "use_sliding_window": True, "no_rope_layers": [1, 1, 0]}),
    "olmo 2": ("olmo2", {"num_key_value_heads": 1}),
    "olmo 3": ("olmo3", {**WINDOW, "num_hidden_layers": 4, "rope_scaling": YARN}),
    "granite": (
        "granite",
        {
            **{"embedding_multiplier": 3.0, "attention_multiplier": 0.2},
            **{"residual_multiplier": 0.6, "logits_scaling": 1.5, "mlp_bias": True},
        },
    ),
}
ALL_CASES = CASES | SCHEDULED_CASES


def config_of(case):
    model_type, changes = ALL_CASES[case]
    return {"model_type": model_type, **SIZES, **changes}


def random_network(config, kind="AutoModelForCausalLM"):
    """Every norm, bias and buffer is random too, so that none can be ignored."""
    import copy

    import torch
    import transformers

    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    network = getattr(transformers, kind).from_config(settings, attn_implementation="eager")
    norms_add_one = config["model_type"].startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    for name, values in network.state_dict().items():
        if name.endswith("A_log"):  # From states that last for many tokens, to some that do not.
            values.normal_(-2, 1.5)
        elif values.is_floating_point() and values.ndim > 1:
            values.normal_(0, values.shape[-1] ** -0.5)
        elif values.is_floating_point():
            adds_one = norms_add_one and not name.endswith("linear_attn.norm.weight")
            values.normal_(not (adds_one or name.endswith("bias")), 0.2)
    return network.eval()
