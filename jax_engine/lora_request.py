"""Names the LoRA adapter of a request."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from jax_engine.errors import InvalidInputError
from jax_engine.utils import checks


@dataclass(frozen=True, eq=False)
class LoRARequest:
    """A PEFT adapter: a folder or hub name, or else its arrays with its config.

    Adapters are told apart by their content, so the name and the id are only labels. Files are read
    again when they change. Arrays are copied at their first use: give new values in a new request.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] | None = None
    _: KW_ONLY
    lora_tensors: Mapping[Any, Any] | None = field(default=None, repr=False)  # By PEFT's names.
    peft_config: Mapping[str, Any] | None = None  # As in adapter_config.json.

    def __post_init__(self) -> None:
        checks.nonempty_text("lora_name", self.lora_name)
        checks.integer(1)("lora_int_id", self.lora_int_id)
        if self.lora_tensors is None and self.peft_config is None:
            object.__setattr__(self, "lora_path", checks.path("lora_path", self.lora_path))
        elif self.lora_path is not None:
            raise InvalidInputError("give lora_path, or lora_tensors and peft_config, and not both")
        for name in ("lora_tensors", "peft_config") if self.lora_path is None else ():
            if not isinstance(value := getattr(self, name), Mapping):
                checks.refuse(name, "a mapping", value)
