"""The real SmolVLM, against transformers, offline and through every protocol."""

import base64

import pytest
from PIL import Image, ImageDraw

from jax_engine import AsyncLLM
from tests.serving.harness import failing, serving
from tests.support.helpers import greedy
from tests.support.vision import file_of

pytestmark = [pytest.mark.oracle, pytest.mark.hub]

MODEL, QUESTION, COUNT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe the picture.", 10
# A tile takes seconds on two cores. With this, each picture is one.
ONE_TILE = {"size": {"longest_edge": 512}}


def drawing(shape, colour, size):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((20, 20, size[0] - 20, size[1] - 20), fill=colour)
    return image


PICTURES = [
    drawing("ellipse", "red", (300, 300)),
    drawing("rectangle", "blue", (640, 200)),
    Image.effect_mandelbrot((200, 260), (-2, -1.5, 1, 1.5), 50),
]


def chat_with(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]


@pytest.fixture(scope="module")
def processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def answers(processor):
    """Each picture's prompt and transformers' greedy tokens."""
    import torch
    from transformers import AutoModelForImageTextToText

    network = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    text = processor.apply_chat_template(chat_with({"type": "image"}), add_generation_prompt=True)
    answers = []
    for image in PICTURES:
        inputs = processor([[image]], [text], return_tensors="pt", **ONE_TILE)
        [ids], [whole] = inputs["input_ids"], network.generate(**inputs, max_new_tokens=COUNT)
        answers.append((ids.tolist(), whole[len(ids) :].tolist()))
    return answers


@pytest.fixture(scope="module")
def server():
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 128, "max_model_len": 256}
    llm = AsyncLLM(
        MODEL, dtype="float32", mm_processor_kwargs=ONE_TILE, enforce_eager=True, **options
    )
    with serving(llm) as served:
        yield served
    llm.close()


def test_three_pictures_give_transformers_tokens_in_every_protocol(server, answers, processor):
    for image, (prompt, tokens) in zip(PICTURES, answers, strict=True):
        url = "data:image/png;base64," + (data := base64.b64encode(file_of(image)).decode())
        reply = server.openai.chat.completions.create(
            model="tiny",
            messages=chat_with({"type": "image_url", "image_url": {"url": url}}),
            temperature=0,
            max_tokens=COUNT,
            extra_body={"return_token_ids": True},
        )
        assert (reply.prompt_token_ids, reply.choices[0].token_ids) == (prompt, tokens)
    assert len({tuple(tokens) for _, tokens in answers}) == 3
    text, own = reply.choices[0].message.content, {"model": "tiny", "temperature": 0}

    given = chat_with({"type": "input_image", "image_url": url, "detail": "auto"})
    assert (
        server.openai.responses.create(input=given, max_output_tokens=COUNT, **own).output_text
        == text
    )
    source = {"type": "base64", "media_type": "image/png", "data": data}
    given = chat_with({"type": "image", "source": source})
    assert (
        server.post("/v1/messages", messages=given, max_tokens=COUNT, **own)["content"][0]["text"]
        == text
    )
    assert server.anthropic.messages.count_tokens(model="tiny", messages=given).input_tokens == len(
        prompt
    )
    params, parts = greedy(COUNT, ignore_eos=False), [{"image": file_of(image)}, {"text": QUESTION}]
    for chunks in (
        server.client.chat([{"role": "user", "parts": parts}], params),
        server.client.generate(prompt, params, images=[file_of(image)]),
    ):
        assert [token for chunk in chunks for token in chunk.token_ids] == tokens


def test_a_bad_image_fails_its_own_request(server):
    for part, cause in [
        (
            {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}},
            "image 0: the file is no image",
        ),
        (
            {"type": "image_url", "image_url": {"url": f"{server.url}/health"}},
            "allowed_media_domains",
        ),
        ({"type": "image_url", "image_url": {"url": "x", "detail": "low"}}, "detail 'low'"),
        ({"type": "video_url", "video_url": {"url": "x"}}, "not 'video_url'"),
        ({"type": "input_audio"}, "not 'input_audio'"),
    ]:
        status, why = server.refusal("/v1/chat/completions", {"messages": chat_with(part)})
        assert (status, cause in why) == (400, True), why
    with failing("INVALID_ARGUMENT", "0 of the placeholder"):
        list(server.client.generate("Text", images=[file_of(PICTURES[0])]))


def test_tiles_have_the_processors_prompt(processor):
    from jax_engine.inputs.image_processors import ImageProcessor
    from jax_engine.scheduler.images import ImageFormat

    sizes = ImageFormat(processor="Idefics3", patch_size=16, merge=4, most_tokens=64, token_id=0)
    settings = processor.image_processor.to_dict()
    text, tiles = ImageProcessor(sizes, settings, {})(PICTURES[1], "<image>" * 64, [])
    assert (
        processor.tokenizer.encode(text) == processor([[PICTURES[1]]], ["<image>"])["input_ids"][0]
    )
    assert len(tiles) == 9
