"""Times SmolVLM's answers about pictures, beside transformers in its faster dtype."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from jax_engine import LLM, SamplingParams

MODEL, ONE_TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]

llm = LLM(MODEL, mm_processor_kwargs=ONE_TILE, max_model_len=1024)
processor, rng = AutoProcessor.from_pretrained(MODEL, **ONE_TILE), np.random.default_rng(0)
text = processor.apply_chat_template(CHAT, add_generation_prompt=True)


def ours(images: list[Image.Image], tokens: int) -> None:
    prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in images]
    llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False
    )


def theirs(images: list[Image.Image], tokens: int) -> None:
    inputs = processor(text=[text] * len(images), images=[[x] for x in images], return_tensors="pt")
    network.generate(**inputs.to(network.dtype), min_new_tokens=tokens, max_new_tokens=tokens)


def seconds(answer: Callable[..., None], count: int, tokens: int) -> float:
    images = [Image.fromarray(rng.integers(0, 256, (480, 640, 3), np.uint8)) for _ in range(count)]
    time.sleep(0.5)  # The other engine's threads stop spinning.
    start = time.perf_counter()
    answer(images, tokens)
    return time.perf_counter() - start


llm.warmup()
networks = {}
for dtype in (torch.float32, torch.bfloat16):
    network = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    networks[seconds(theirs, 1, 2)] = network
network = networks[min(networks)]
for count, tokens in ((1, 1), (8, 64)):
    turns = [[seconds(each, count, tokens) for each in (ours, theirs)] for _ in range(3)]
    own, other = map(statistics.median, zip(*turns, strict=True))
    print(f"| {count} | {tokens} | {own:.2f} | {other:.2f} ({network.dtype}) | {other / own:.2f} |")
