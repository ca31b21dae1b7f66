"""The bytes of a message between hosts: MessagePack, and the types of `wire_types`.

Such a type travels as `{None: parts}`, so no plain dict may have the key None. Decoding builds
nothing else, whoever sent the bytes.
"""

import functools
from typing import Any, NoReturn

import msgpack

from jax_engine.distributed.wire_types import BUILDERS, SPLITTERS
from jax_engine.errors import first_line


class MalformedMessageError(ConnectionError):
    """A message cannot be decoded, so its link is unusable."""


def encode(message: object) -> bytes:
    try:
        return _pack(message)
    except UnicodeEncodeError:  # A path may hold a lone surrogate. Allowing for one is slower.
        return _pack(message, unicode_errors="surrogatepass")


def decode(data: bytes) -> Any:
    try:
        return msgpack.unpackb(
            data,
            object_hook=_build,
            ext_hook=_refuse_extension,
            max_ext_len=0,  # MessagePack's timestamps do not pass through the hook.
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except Exception as error:  # NumPy and the records' own constructors can raise anything.
        cause = f"it sent a message that cannot be read: {first_line(error):.200}"
        raise MalformedMessageError(cause) from None


def _split(value: Any) -> object:
    if (split := SPLITTERS.get(type(value))) is not None:
        return {None: split(value)}
    if isinstance(value, str):  # Such as a prompt from a NumPy array.
        return str.__str__(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent between hosts")


def _build(pairs: dict[Any, Any]) -> Any:
    if None not in pairs:
        return pairs
    parts = pairs[None]
    return BUILDERS[parts.pop()](*parts)


def _refuse_extension(code: int, data: bytes) -> NoReturn:
    raise ValueError(f"extension {code} is not part of the protocol")


_pack = functools.partial(msgpack.packb, default=_split, strict_types=True)
