"""Writes a random model of 3.1 billion parameters, with Llama 3.2 3B's layers, for scripts/compare.

.venvs/run/bin/python -m scripts.bench.make_3b_model FOLDER
"""

import sys
from pathlib import Path

from jax_engine.loaders.conversion import copy_files
from jax_engine.loaders.hub.model_files import TOKENIZER_FILES, ModelFiles
from tests.support.big_checkpoints import write_checkpoint

(folder := Path(sys.argv[1])).mkdir()
copy_files(ModelFiles("HuggingFaceTB/SmolLM2-360M-Instruct").folder, TOKENIZER_FILES, folder)
write_checkpoint(
    folder,
    layers=28,
    hidden_size=3072,
    intermediate_size=8192,
    num_attention_heads=24,
    num_key_value_heads=8,
    vocab_size=49_152,
    max_position_embeddings=8192,
)
