"""The configs of real models. Only their sizes matter, because no weights are loaded."""

# The sizes that Meta publishes for Llama 3.1 8B.
from jax_engine.loaders.description import DRAFTER_KEY, PROCESSOR_KEY

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "torch_dtype": "bfloat16",
}
LLAMA_70B = {
    **LLAMA_8B,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
# The sizes and settings that Qwen publishes for Qwen2.5-32B-Instruct-AWQ.
QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "torch_dtype": "bfloat16",
}
QWEN_32B_AWQ = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152_064,
    "hidden_size": 5120,
    "intermediate_size": 27_648,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
    "rope_theta": 1_000_000.0,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
}
# The sizes that Qwen publishes for Qwen3-30B-A3B.
QWEN_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
    "torch_dtype": "bfloat16",
}
# The sizes that Google publishes for Gemma 3 27B. Five layers in six slide.
GEMMA_27B = {
    "architectures": ["Gemma3ForCausalLM"],
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
    "max_position_embeddings": 131_072,
    "torch_dtype": "bfloat16",
}
# The sizes that Qwen publishes for the text models of Qwen3.5-27B and Qwen3.5-35B-A3B.
QWEN35_27B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
    "dtype": "bfloat16",
}
QWEN35_35B_A3B = {
    **QWEN35_27B,
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
}
# The sizes that OpenAI publishes for gpt-oss-120b.
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_local_experts": 128,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}
# The sizes that DeepSeek publishes for DeepSeek-V3.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163_840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
MINILM = {
    "architectures": ["BertForSequenceClassification"],
    "model_type": "bert",
    "vocab_size": 30_522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False}
LLAMA_8B_GPTQ = {**LLAMA_8B, "quantization_config": GPTQ}

LLAMA_1B = {
    **LLAMA_8B,
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64},
    "tie_word_embeddings": True,
}
EAGLE3_8B = {**LLAMA_8B, "num_hidden_layers": 1, "draft_vocab_size": 32_000}


def with_drafter(config, method, drafter=None):
    """The config as the engine has it in memory, and the option."""
    own = {"method": method, "config": drafter, "quantization": None}
    option = {"method": method, "num_speculative_tokens": 3} | ({"model": "."} if drafter else {})
    return {**config, DRAFTER_KEY: own}, {"speculative_config": option}


DRAFTING = {
    "eagle3": with_drafter(LLAMA_8B, "eagle3", EAGLE3_8B),
    "draft model": with_drafter(LLAMA_8B, "draft_model", LLAMA_1B),
    "mtp": with_drafter(QWEN35_35B_A3B, "mtp"),
}
ADAPTERS = {"enable_lora": True, "max_loras": 8, "max_lora_rank": 16}

# The towers' sizes are the published ones, or their configs' defaults.
VISION = {
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "text_config": {**QWEN3_8B, "max_position_embeddings": 262_144, "architectures": None},
        "vision_config": {"out_hidden_size": 4096},
        PROCESSOR_KEY: {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "patch_size": 16},
    },
    "gemma 3": {
        "model_type": "gemma3",
        "text_config": {**GEMMA_27B, "architectures": None},
        "vision_config": {"hidden_size": 1152, "intermediate_size": 4304, "image_size": 896}
        | {"num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14},
        PROCESSOR_KEY: {},
    },
    "gemma 4": {
        "model_type": "gemma4",
        "text_config": {"use_bidirectional_attention": "vision", "dtype": "bfloat16"},
        "vision_config": {"use_clipped_linears": True},
        PROCESSOR_KEY: {},
    },
}
