"""Writes a random model for scripts/compare: with Llama 3.2 3B's layers, or a small Mixtral.

.venvs/main/bin/python -m scripts.bench.make_model 3b|experts FOLDER
"""

import sys
from pathlib import Path

from jax_engine.loaders.conversion import copy_files
from jax_engine.loaders.hub.model_files import TOKENIZER_FILES, ModelFiles
from tests.support.big_checkpoints import write_checkpoint
from tests.support.tiny_models import CONFIG, write_any_model

SHARED = {"vocab_size": 49_152, "max_position_embeddings": 8192}
DENSE = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
}
EXPERTS = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_hidden_layers": 16,
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
}

kind, folder = sys.argv[1], Path(sys.argv[2])
folder.mkdir()
copy_files(ModelFiles("HuggingFaceTB/SmolLM2-360M-Instruct").folder, TOKENIZER_FILES, folder)
if kind == "experts":
    write_any_model(folder, CONFIG | SHARED | EXPERTS)
else:
    write_checkpoint(folder, layers=28, **SHARED, **DENSE)
