"""Turns a safetensors model into PyTorch files."""


def state_of(folder):
    """Takes the weights out of a safetensors model."""
    from safetensors.torch import load_file

    state = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return state


def as_shards(folder, state):
    from huggingface_hub import save_torch_state_dict

    save_torch_state_dict(state, folder, max_shard_size=200_000, safe_serialization=False)
    assert len(list(folder.glob("*.bin"))) > 3
