"""Tiny vision models of each family, saved by transformers, and its logits for their prompts."""

import io
import json

import numpy as np

from tests.support import families, tiny_models

IMAGE, BEGIN, END = 400, 401, 402
TOKENS = ["<image>", "<begin>", "<end>", "<fake_token_around_image>", "<global-img>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "patch_size": 4}
_SIGLIP = {**_TOWER, "num_hidden_layers": 2, "image_size": 32}
_QWEN = {
    **{"hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4, "depth": 3},
    **{"out_hidden_size": 48, "num_position_embeddings": 25},
}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 48 * 64}}
_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": BEGIN, "vision_end_token_id": END}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_GEMMA_IDS = {"image_token_id": IMAGE, "boi_token_id": BEGIN, "eoi_token_id": END}


def _text(case, **changes):
    return families.config_of(case) | {"vocab_size": 410, "max_position_embeddings": 512} | changes


def _qwen3_vl(model_type, case):
    text = _text(case, model_type=f"{model_type}_text", rope_parameters=_MROPE, head_dim=16)
    vision = _QWEN | {"deepstack_visual_indexes": [0, 2]}
    return {"model_type": model_type, "text_config": text, "vision_config": vision, **_QWEN_IDS}


# Each one's config, its processor's class and settings, and its placeholder.
CASES = {
    "smolvlm": (
        {"model_type": "idefics3", "text_config": _text("llama yarn"), "vision_config": _SIGLIP}
        | {"image_token_id": IMAGE, "scale_factor": 4, "pad_token_id": 2},
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}),
        "<image>",
    ),
    "gemma 3": (
        {"model_type": "gemma3", "text_config": _text("gemma 3"), "vision_config": _SIGLIP}
        | {"image_token_index": IMAGE, "boi_token_index": BEGIN, "eoi_token_index": END}
        | {"mm_tokens_per_image": 16},
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
        "<begin>",
    ),
    "gemma 4": (
        {
            "model_type": "gemma4",
            "text_config": _text(
                "gemma 4, shared keys",
                **{"num_hidden_layers": 4, "layer_types": families.PAIRS * 2},
                **{"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 410},
                use_bidirectional_attention="vision",
            ),
            "vision_config": _TOWER
            | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
            | {"position_embedding_size": 300, "use_clipped_linears": True, "standardize": True},
            **_GEMMA_IDS,
        },
        ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
        "<image>",
    ),
    "qwen3-vl": (_qwen3_vl("qwen3_vl", "qwen3"), ("Qwen2VL", _QWEN_PIXELS), "<begin><image><end>"),
    "qwen3-vl moe": (
        _qwen3_vl("qwen3_vl_moe", "qwen3 moe"),
        ("Qwen2VL", _QWEN_PIXELS),
        "<begin><image><end>",
    ),
    "qwen3.5": (
        {
            "model_type": "qwen3_5",
            "text_config": _text(
                "qwen3.5", rope_parameters=_MROPE | {"partial_rotary_factor": 0.5}
            ),
            "vision_config": _QWEN,
            **_QWEN_IDS,
        },
        ("Qwen2VL", _QWEN_PIXELS),
        "<begin><image><end>",
    ),
}


def picture(width, height, seed=0):
    from PIL import Image

    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")
    )


def file_of(image, format="PNG", **settings):
    image.save(data := io.BytesIO(), format, **settings)
    return data.getvalue()


class VisionModel:
    def __init__(self, folder, case):
        import transformers

        config, (kind, settings), self.placeholder = CASES[case]
        self.folder, self.network = (
            folder,
            families.random_network(config, "AutoModelForImageTextToText"),
        )
        for name, values in self.network.state_dict().items():
            if name.endswith(("_min", "_max")):
                values.uniform_(0.8, 1.6).mul_(-1 if name.endswith("_min") else 1)
            elif values.ndim > 3:  # A convolution.
                values.normal_(0, values[0].numel() ** -0.5)
            elif values.ndim == 1 and ("vision" in name or "visual" in name) and "weight" in name:
                values.normal_(1, 0.2)
        self.network.save_pretrained(folder)
        self.processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
        self.processor.save_pretrained(folder)
        tokenizer = tiny_models.byte_level_tokenizer()
        tokenizer.add_tokens([f"<spare {n}>" for n in range(tokenizer.get_vocab_size(), IMAGE)])
        tokenizer.add_special_tokens(TOKENS)
        assert tokenizer.token_to_id("<image>") == IMAGE
        tiny_models.write_tokenizer(folder, tokenizer)
        own = json.loads((path := folder / "tokenizer_config.json").read_text())
        path.write_text(
            json.dumps(own | {"chat_template": TEMPLATE.replace("MARK", self.placeholder)})
        )

    def prompt(self, text, *images):
        """`text` has {0} for each image."""
        return {"prompt": text.format(self.placeholder), "multi_modal_data": {"image": [*images]}}

    def largest_error(self, result, images):
        """Of a result whose log-probabilities are every token's raw logits."""
        import torch

        kind, errors = self.network.config.model_type, []
        inputs = {}
        if images:
            inputs = dict(
                self.processor([images] if kind == "idefics3" else images, return_tensors="pt")
            )
            inputs = {k: v for k, v in inputs.items() if not k.startswith("num_")}
        for output in result.outputs:
            ids = torch.tensor([result.prompt_token_ids + output.token_ids])
            if kind != "idefics3":
                inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (
                    ids == IMAGE
                ).long()
            with torch.no_grad():
                logits = self.network(ids, **inputs).logits[
                    0, len(result.prompt_token_ids) - 1 : -1
                ]
            ours = [[entry[token].logprob for token in sorted(entry)] for entry in output.logprobs]
            errors.append(abs(ours - logits.numpy()).max())
        return max(errors)
