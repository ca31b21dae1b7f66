"""The server's options: one definition, from which the flags are derived."""

import json
import math
import os
import ssl
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from jax_engine import InvalidInputError
from jax_engine.serving.chat.call_formats import TOOL_CALL_PARSERS
from jax_engine.serving.chat.parser import AUTO
from jax_engine.serving.chat.reasoning import REASONING_PARSERS

KEY_VARIABLES = ("JAX_ENGINE_API_KEY", "VLLM_API_KEY")
# transformers takes these itself. A client must not reach them, least of all the template.
NOT_TEMPLATE_VARIABLES = {
    *("chat_template", "conversation", "messages", "tools", "tokenize", "tokenizer_kwargs"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_PARSERS = {
    "tool_call_parser": [AUTO, *sorted(TOOL_CALL_PARSERS)],
    "reasoning_parser": [AUTO, *sorted(REASONING_PARSERS)],
}


def _option(default: Any, help: str, *, low: float = 0, high: float = math.inf) -> Any:
    help += "" if default is None or default is False else f" ({default})"
    return field(default=default, metadata={"help": help, "range": (low, high)})


@dataclass(frozen=True, kw_only=True, repr=False)
class ServerOptions:
    """The options of `jax-engine serve`, beside the engine's."""

    host: str = _option("127.0.0.1", "The address to listen on")
    port: int = _option(8000, "The HTTP port; 0 picks a free one", high=65535)
    grpc_port: int = _option(50051, "The gRPC port; 0 picks a free one", high=65535)
    probe_port: int | None = _option(
        None, "A further port with only gRPC health, and never TLS", high=65535
    )
    api_key: list[str] | None = _option(None, f"Accepted bearer tokens; or set {KEY_VARIABLES[0]}")
    ssl_certfile: str | None = _option(None, "A PEM certificate chain, for TLS on both protocols")
    ssl_keyfile: str | None = _option(None, "Its private key, unless the same file holds it")

    served_model_name: list[str] | None = _option(None, "The names that requests may use")
    lora_modules: list[str] | None = _option(None, "Adapters to serve as models, each NAME=PATH")
    lora_dir: str | None = _option(None, "Lets clients load and unload the adapters within it")
    weights_dir: str | None = _option(
        None, "Lets clients with the key sleep, wake, and reload weights from within it"
    )
    chat_template: str | None = _option(None, "A Jinja file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] | None = _option(
        None, "Variables for the chat template, which a request can override"
    )
    enable_auto_tool_choice: bool | None = _option(
        None, "Let the model decide whether to call a tool; by default if its format is known"
    )
    tool_call_parser: str | None = _option(None, ", ".join(_PARSERS["tool_call_parser"]))
    reasoning_parser: str | None = _option(None, ", ".join(_PARSERS["reasoning_parser"]))
    split_special_tokens: bool = _option(False, "Read special tokens in messages as plain text")
    enable_log_requests: bool = _option(False, "Log each request's prompt")
    disable_log_stats: bool = _option(False, "Log no line of throughput and load")
    log_stats_interval: float = _option(10, "Seconds between those lines", low=0.001)
    allowed_origins: list[str] | None = _option(None, "The origins that CORS allows, or *")
    profiler_dir: str | None = _option(None, "Allows /start_profile, which writes its traces here")
    response_store_bytes: int = _option(
        256 * 2**20, "For the responses of /v1/responses; 0 is none"
    )
    response_store_ttl: float = _option(3600, "Seconds for which those are kept", low=0.001)

    max_body_bytes: int = _option(16 * 2**20, "The largest request", low=1, high=2**31 - 1)
    max_schema_bytes: int = _option(256 * 2**10, "The largest schema or grammar", low=1)
    max_n: int = _option(128, "The most samples of one prompt", low=1)
    max_queue_depth: int = _option(4096, "The most open sequences beyond those that can run")
    client_timeout: float = _option(60, "Seconds to wait for a client to send or read", low=0.001)
    step_timeout: float = _option(300, "Seconds after which a step counts as stuck", low=0.001)
    drain_timeout: float = _option(60, "Seconds that open requests get after SIGTERM")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, (low, high) = getattr(self, option.name), option.metadata["range"]
            if type(value) in (int, float) and not low <= value <= high:
                raise _refusal(option.name, f"must be from {low} to {high}, not {value}")
        for name, known in _PARSERS.items():
            if (value := getattr(self, name)) not in (None, *known):
                raise _refusal(name, f"must be one of {', '.join(known)}, not {value!r}")
        variables = self.default_chat_template_kwargs or {}
        if not isinstance(variables, dict):
            raise _refusal("default_chat_template_kwargs", "must be a JSON object")
        if reserved := variables.keys() & NOT_TEMPLATE_VARIABLES:
            raise _refusal("default_chat_template_kwargs", f"cannot set {min(reserved)!r}")
        if self.allowed_origins is not None:
            object.__setattr__(self, "allowed_origins", _read_origins(self.allowed_origins))
        if wrong := [name for name, path in self.adapters if not (name and path)]:
            raise _refusal("lora_modules", f"takes NAME=PATH, not {wrong[0]!r}")
        if not self.host:
            raise _refusal("host", "is empty; 0.0.0.0 listens on every address")
        self._check_certificate()
        object.__setattr__(self, "api_key", read_keys(self.api_key))
        if self.weights_dir and not self.api_key:
            raise _refusal("weights_dir", "needs --api-key")
        if self.chat_template is not None:
            object.__setattr__(self, "chat_template", _read_template(self.chat_template))

    @property
    def adapters(self) -> list[tuple[str, str]]:
        return [each.partition("=")[::2] for each in self.lora_modules or ()]

    def _check_certificate(self) -> None:
        if self.ssl_certfile is None:
            if self.ssl_keyfile is not None:
                raise _refusal("ssl_keyfile", "needs --ssl-certfile")
            return
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
        except OSError as error:
            raise _refusal(
                "ssl_certfile",
                f"and --ssl-keyfile must be a PEM certificate and its unencrypted key: {error}",
            ) from None


def read_keys(given: list[str] | None) -> list[str] | None:
    keys = given or [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]
    keys = [key.strip() for key in keys]  # A secret made from a file often ends in a line break.
    # An empty key more likely means a missing secret than an open server.
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise InvalidInputError("an API key must be printable ASCII, and not empty")
    return keys or None


def _read_origins(given: list[str]) -> list[str]:
    """vLLM takes them as one JSON list."""
    try:
        return [x for each in given for x in (json.loads(each) if each[:1] == "[" else [each])]
    except ValueError as error:
        raise _refusal("allowed_origins", f"is not JSON: {error}") from None


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        data = Path(given).expanduser().read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise _refusal("chat_template", f"{given} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise _refusal("chat_template", f"{given} is not UTF-8 (byte {error.start})") from None
    if not text.strip():
        raise _refusal("chat_template", f"{given} is empty")
    return text


def _refusal(option: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"--{option.replace('_', '-')} {problem}")
