"""Keeps users' text from becoming special tokens.

A tokenizer finds its special tokens before it normalizes a text. So a mark inside one hides it, and
a normalizer that deletes the mark leaves the plain text.
"""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jax_engine.inputs.messages import Message
from jax_engine.utils import checks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = "\ufdd0\ufdd1"  # Unicode keeps these for a program's own use.
# Some templates make a special token of the role, as in "<|" + role + "|>".
_ROLE = checks.one_of("system", "developer", "user", "assistant", "tool", "function", "ipython")


class Escaper:
    """Marks the special tokens in users' text, and tokenizes the marked ones as plain text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        from tokenizers import Tokenizer

        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        special = [token for token in settings["added_tokens"] if token["special"]]
        for token in special:
            token["normalized"] = False
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        normalizers = [unmark, *filter(None, [settings["normalizer"]])]
        settings["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        self._backend = Tokenizer.from_str(
            json.dumps(settings | {"truncation": None, "padding": None})
        )
        # Matches after the first character of each, even where two overlap.
        rests: dict[str, list[str]] = {}
        for first, *rest in (token["content"] for token in special):
            rests.setdefault(re.escape(first), []).append(re.escape("".join(rest)))
        inside = (f"{first}(?={'|'.join(each)})" for first, each in rests.items())
        self._inside = re.compile("|".join(inside) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Marks the special tokens in every string of a JSON value."""
        if isinstance(value, str):
            return self._inside.sub(rf"\g<0>{MARK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def escape_messages(self, messages: list[Message]) -> list[Message]:
        for index, message in enumerate(messages):
            _ROLE(f"with split_special_tokens, messages[{index}]['role']", message["role"])
        return self.escape(messages)

    def tokenize(self, escaped: str, add_special_tokens: bool) -> list[int]:
        # Only the form for a batch releases the GIL.
        return self._backend.encode_batch([escaped], add_special_tokens=add_special_tokens)[0].ids
