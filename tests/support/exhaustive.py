"""The cases that `scripts/test` leaves to its opt-in `exhaustive` stage, to stay within its time.

Each repeats on another chip, size or type what a case that stays already checks.
"""

import re

_PATTERNS = (
    r"test_the_kernel_builds_for_every_case\[compiled-(v5e:2x2-[a-l]|v6e:2x2-[^a-l])",
    r"test_each_family_builds\[compiled-(v5e:2x2-[a-m]|v6e:2x2-[^a-m])",
    r"test_each_weight_layout_builds_and_stays_packed\[compiled-v6e",
    r"test_llama_builds_for_other_generations\[compiled-(v5p|tpu7x|v4:2x2x1-\{\})",
    r"test_the_largest_forward_pass_of_llama_8b_builds\[compiled-v6e",
    r"test_the_largest_page_table_that_is_accepted_builds\[compiled",
    r"test_a_decode_step_copies_neither_the_pool_nor_a_layer\[compiled-(v6e|v5e:2x2-float32)",
    r"test_an_encoders_whole_step_builds\[compiled-v5e",
    r"test_the_plan_of_a_large_model\[compiled",
    r"test_8b_builds_for_one_v5e_chip\[compiled-\{'quantization",
    r"test_only_activations_and_logits_cross_between_chips\[compiled-.*v5e",
    r"test_decode_needs_fewer_bundles",
    r"test_matches_the_reference\[(cuda|tpu)-(no gr|one kv|wide|peaked)",
    r"test_matches_the_reference\[(cuda|tpu)-head size (8|256|512)\]",
    r"test_block_shape_does_not_matter\[tpu-large",
    r"test_a_quantized_product_matches_the_reference\[tpu-float32",
    r"test_for_every_block_shape_over_poisoned_memory\[tpu-(32|16-.*keys=16)",
    r"test_the_interpreted_tpu_kernel_generates_the_same_tokens\[1",
    r"test_quantized_weights\[(awq-1|ct-|fp8-blocks-2|bnb-nf4-double-1|gptq-experts-desc-act-1)",
    r"test_float32_logits_match_the_makers_dequantized_model\[.*-1\]",
    r"test_float32_matches_transformers\[(portable|forced)",
    r"test_options_do_not_change_the_output\[\{'(tensor_parallel_size': 2|attention_backend)",
    r"test_sound_products_pass\[(int2|fp|nf4|int8-point|int4-none)",
    r"test_the_tpu_attention_kernel_passes\[(fp8|both)",
)


def pytest_itemcollected(item):
    if re.match("|".join(_PATTERNS), item.name):
        item.add_marker("exhaustive")
