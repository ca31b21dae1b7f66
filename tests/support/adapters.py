"""Random LoRA adapters for the tiny Llama, with no torch."""

import json

import numpy as np
from safetensors.numpy import save_file

from jax_engine import LoRARequest
from tests.support.tiny_models import CONFIG

SHAPES = {
    **{"self_attn.q_proj": (72, 72), "self_attn.v_proj": (24, 72), "self_attn.o_proj": (72, 72)},
    **{"mlp.up_proj": (107, 72), "mlp.down_proj": (72, 107)},
}


def random_adapter(seed, rank=4, shapes=SHAPES, layers=CONFIG["num_hidden_layers"]):
    rng, tensors = np.random.default_rng(seed), {}
    for layer in range(layers):
        for module, (outputs, inputs) in shapes.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            for part, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                values = rng.normal(0, 0.5 * shape[1] ** -0.5, shape)
                tensors[f"{name}.lora_{part}.weight"] = values.astype(np.float32)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(shapes)}
    return LoRARequest(f"adapter {seed}", seed + 1, lora_tensors=tensors, peft_config=config)


def write_adapter(folder, seed, **settings):
    adapter = random_adapter(seed, **settings)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(adapter.lora_tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(adapter.peft_config))
    return LoRARequest(folder.name, 1, folder)
