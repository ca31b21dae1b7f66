"""Models that take images, against transformers."""

import json
import shutil
from unittest import mock

import pytest
from safetensors.numpy import load_file

from jax_engine import ModelError, plan
from jax_engine.loaders.description import PROCESSOR_KEY, without_parts
from tests.support import configs, tiny_models
from tests.support.helpers import (
    assert_no_page_is_held,
    assert_same_outputs,
    generate,
    greedy,
    poison_device_memory,
    recorded_compiles,
    refused,
    seeded,
    small_llm,
)
from tests.support.internals import draft_counts_of, preempted_once, runner_of
from tests.support.vision import BEGIN, END, IMAGE, VisionModel, picture

pytestmark = pytest.mark.oracle

LOGITS = {"max_logprobs": -1, "logprobs_mode": "raw_logits", "max_model_len": 384}
PARAMS = greedy(20, logprobs=-1, allowed_token_ids=list(range(3, 400)))
WIDE, TALL, OTHER = picture(70, 30), picture(25, 52, 1), picture(70, 30, 2)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return VisionModel(tmp_path_factory.mktemp("qwen"), "qwen3-vl")


@pytest.fixture(scope="module")
def _qwen_llm(qwen):
    with small_llm(qwen.folder, max_model_len=384) as llm:
        yield llm


@pytest.fixture
def seeing(_qwen_llm):
    _qwen_llm.reset_prefix_cache()
    return _qwen_llm


def count_encodes(llm, prompts, params):
    with mock.patch.object(runner := runner_of(llm), "run", wraps=runner.run) as run:
        results = generate(llm, prompts, params)
    return results, sum(call.args[0].name == "encode_image" for call in run.call_args_list)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("smolvlm", {"max_num_batched_tokens": 7}),
        ("gemma 3", {"max_num_batched_tokens": 24, "attention_backend": "xla"}),
        ("gemma 4", {"max_num_batched_tokens": 80}),
        ("qwen3-vl", {"max_num_batched_tokens": 8}),
        ("qwen3-vl moe", {"max_num_batched_tokens": 8}),
        ("qwen3.5", {"max_num_batched_tokens": 8}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_logits_in_chunks_among_text_after_preemption_and_a_hit(case, options, tmp_path):
    model = VisionModel(tmp_path, case)
    texts = ["The quick brown fox {0} jumps\n{0} over the dog", "The dog", "{0}", "The sun " * 5]
    images = [[WIDE, TALL], [], [TALL], []]
    prompts = [model.prompt(text, *own) for text, own in zip(texts, images, strict=True)]
    with small_llm(tmp_path, tensor_parallel_size=2, **LOGITS, **options) as llm:
        poison_device_memory(llm)
        with preempted_once(llm, at_length=48):
            results = generate(llm, prompts, PARAMS)
        # Its prefix ends in or after the second image.
        [again] = generate(llm, model.prompt(texts[0].removesuffix(" dog"), *images[0]), PARAMS)
        assert_no_page_is_held(llm)
    assert again.num_cached_tokens >= 32
    for result, own in zip([*results, again], [*images, images[0]], strict=True):
        assert model.largest_error(result, own) < 1e-4


@pytest.mark.parametrize("crops", [False, True])
def test_gemma_3s_prompt_is_its_processors(tmp_path, crops):
    from transformers import AutoTokenizer, Gemma3Processor

    model = VisionModel(tmp_path, "gemma 3")
    own = {"image_token": "<image>", "boi_token": "<begin>", "eoi_token": "<end>"}
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, extra_special_tokens=own)
    processor, image = (
        Gemma3Processor(model.processor, tokenizer, image_seq_length=16),
        picture(600, 260),
    )
    settings = {"do_pan_and_scan": crops}
    [ids] = processor([[image]], ["Look\n<begin>\nhere"], **settings)["input_ids"]
    with small_llm(tmp_path, mm_processor_kwargs=settings, max_num_batched_tokens=16) as llm:
        prompts = [model.prompt("Look\n{0}\nhere", image)]
        prompts.append({"prompt_token_ids": ids, "multi_modal_data": {"image": image}})
        from_text, from_ids = generate(llm, prompts, greedy(3, logprobs=0))
    assert from_text.prompt_token_ids == list(ids)
    assert list(ids).count(IMAGE) == 16 * (1 + 2 * crops)
    assert_same_outputs([from_ids], [from_text])
    with small_llm(tmp_path, max_num_batched_tokens=8) as llm, refused("16 tokens need one step"):
        generate(llm, prompts[0], greedy(1))


def test_an_image_is_in_the_prefix_hash_and_is_encoded_once(qwen, seeing):
    def run(text, image, **fields):
        [result], encodes = count_encodes(seeing, qwen.prompt(text, image), greedy(2, **fields))
        return result.num_cached_tokens, encodes

    text = "xq" * 9 + "{0}" + "xq" * 12  # The image starts in the second block.
    assert run(text, WIDE) == (0, 1)
    assert run(text, OTHER) == (16, 1)
    assert run(text, WIDE.copy()) == (80, 0)
    assert run("Other " + text, WIDE) == (0, 0)
    assert count_encodes(seeing, qwen.prompt("{0}{0}", TALL, TALL), seeded(0, 2, n=3))[1] == 1


@pytest.mark.all_buckets
def test_more_images_than_the_cache_holds_and_none_compiles(qwen, seeing):
    seeing.warmup()
    images = [picture(40 + seed % 30, 60, seed) for seed in range(60)]
    prompts, params = [qwen.prompt("{0}", each) for each in images], greedy(1, logprobs=0)
    with recorded_compiles() as compiles:
        first, encodes = count_encodes(seeing, prompts, params)
        salted = [each | {"cache_salt": "new"} for each in prompts[::-1]]
        second, again = count_encodes(seeing, salted, params)
    assert (compiles, encodes) == ([], 60)
    assert 0 < again < 40  # The latest are still there.
    assert_same_outputs(second[::-1], first)


def test_images_go_with_replicas_drafts_and_new_weights(qwen, seeing):
    prompts = [qwen.prompt("{0} A", WIDE), qwen.prompt("B {0}{0}", TALL, OTHER), "The dog"]
    expected = generate(seeing, prompts, params := seeded(1, 12, logprobs=0))
    drafts = {"model": qwen.folder, "num_speculative_tokens": 2, "adaptive": False}
    options = {"data_parallel_size": 2, "speculative_config": drafts, "enable_lora": True}
    with small_llm(qwen.folder, load_format="dummy", max_model_len=384, **options) as llm:
        assert (
            generate(llm, prompts, params)[0].outputs[0].token_ids
            != expected[0].outputs[0].token_ids
        )
        llm.update_weights(load_file(qwen.folder / "model.safetensors"))
        llm.sleep()
        llm.wake_up()
        assert_same_outputs(generate(llm, prompts, params), expected)
        assert draft_counts_of(llm)[0]


def test_placeholders_must_match_the_images(qwen, seeing):
    def with_ids(*ids):
        return {"prompt_token_ids": [*ids], "multi_modal_data": {"image": TALL}}

    [expected] = generate(seeing, qwen.prompt("{0}", TALL), greedy(2))
    assert (
        generate(seeing, with_ids(0, BEGIN, IMAGE, END), greedy(2))[0].outputs == expected.outputs
    )
    count = expected.prompt_token_ids.count(IMAGE)
    for prompt, cause in [
        (qwen.prompt("{0}{0}", TALL), "has 2 of the placeholder <image> for 1 images"),
        (qwen.prompt("None", TALL), "has 0 of the placeholder"),
        (with_ids(*[IMAGE] * (count - 1)), f"has {count - 1} of the placeholder"),
        (with_ids(IMAGE, 5, *[IMAGE] * (count - 1)), f"needs {count} placeholders in a row"),
        (qwen.prompt("{0}" * 33, *[TALL] * 33), "33 images, and limit_mm_per_prompt allows 32"),
        (qwen.prompt("{0}" * 30, *[TALL] * 30), "the images have at least"),
        (qwen.prompt("{0}", picture(900, 2)), "image 0: .*aspect ratio"),
        ({"prompt": "a", "multi_modal_data": {"video": []}}, "'video' is not supported"),
    ]:
        with refused(cause):
            generate(seeing, prompt, greedy(1))


def test_text_is_served_as_ever_where_the_tower_cannot_be(qwen, seeing, tmp_path, monkeypatch):
    def assert_takes_only_text(folder, why, **options):
        with small_llm(folder, max_model_len=384, **options) as llm:
            assert llm.memory_plan.tower_bytes == 0
            assert_same_outputs(generate(llm, "The dog", params), expected)
            with refused(f"this engine takes no images: .*{why}"):
                generate(llm, qwen.prompt("{0}", WIDE), params)

    def cut_the_tower(tensors):
        del tensors[next(name for name in tensors if "merger" in name)]

    expected = generate(seeing, "The dog", params := greedy(4, logprobs=0))
    assert_takes_only_text(qwen.folder, "allows none", limit_mm_per_prompt={"image": 0})
    folder = tiny_models.edit_tensors(shutil.copytree(qwen.folder, tmp_path / "cut"), cut_the_tower)
    assert_takes_only_text(folder, "lacks tensor")
    with refused("lacks tensor visual.*merger", ModelError):
        small_llm(folder, limit_mm_per_prompt={"image": 1})
    with refused("mm_processor_kwargs has no setting 'fps'"):
        small_llm(qwen.folder, mm_processor_kwargs={"fps": 1})
    with refused("only images are supported"):
        small_llm(qwen.folder, limit_mm_per_prompt={"audio": 1})
    with monkeypatch.context() as patch:
        patch.setattr("jax_engine.config.source.find_spec", lambda name: None)
        assert_takes_only_text(qwen.folder, "Pillow is not installed")


def test_the_plan_counts_the_tower_unless_it_would_crowd_out_text(tmp_path):
    config = configs.VISION["qwen3-vl"]
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config[PROCESSOR_KEY]))
    (tmp_path / "config.json").write_text(json.dumps(without_parts(config)))
    roomy, none = (
        plan(tmp_path, "h100", max_model_len=8192, limit_mm_per_prompt=limit)
        for limit in (None, {"image": 0})
    )
    assert roomy.memory.tower_bytes == roomy.memory.weight_bytes - none.memory.weight_bytes > 2**30
    assert "vision tower" in str(roomy)
    tight = plan(tmp_path, "v6e-1")
    assert tight.memory == plan(tmp_path, "v6e-1", limit_mm_per_prompt={"image": 0}).memory
    assert "the vision tower is left out" in str(tight)
    assert plan(tmp_path, "v6e-1", max_model_len=8192).memory.tower_bytes
