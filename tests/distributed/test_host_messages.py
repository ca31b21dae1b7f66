"""The format of the hosts' messages."""

import contextlib
import dataclasses
import pickle

import msgpack
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jax_engine import outputs
from jax_engine.distributed import wire_types
from jax_engine.distributed.messages import MalformedMessageError, decode, encode
from tests.support.fuzzing import fuzz

RECORDS = (*wire_types.NAMED_TUPLES, *wire_types.DATACLASSES)
DTYPES = st.sampled_from("?bhilqBHILQefd").map(np.dtype)
TEXT = st.text(st.characters(exclude_categories=()), max_size=8)  # With lone surrogates.
IDS = st.lists(st.integers(-1, 2**31 - 1), max_size=3).flatmap(
    lambda ids: st.sampled_from([ids, ids * 40])
)
PLAIN = st.none() | st.booleans() | st.floats() | TEXT | st.binary(max_size=8)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))


def records(kind, values):
    if not dataclasses.is_dataclass(kind):
        return st.builds(kind, **dict.fromkeys(kind._fields, values))
    fields = dataclasses.fields(kind)
    return st.builds(kind, **{f.name: IDS if f.type == list[int] else values for f in fields})


MESSAGES = st.recursive(
    PLAIN
    | st.integers(-(2**70), 2**70)
    | ARRAYS
    | ARRAYS.map(np.transpose)
    | DTYPES.flatmap(arrays.from_dtype),
    lambda values: st.one_of(
        st.lists(values, max_size=3),
        st.lists(values, max_size=3).map(tuple),
        st.dictionaries(TEXT | st.integers(0, 99), values, max_size=3),
        *(records(kind, values) for kind in RECORDS),
    ),
    max_leaves=12,
)


def spelled(value):
    """Equal only for equal types and bits. It fails on any type that is not of the protocol."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        assert value.dtype.kind in "biuf"
        return kind is np.ndarray, value.dtype, value.shape, value.tobytes()
    if kind in wire_types.DATACLASSES:
        return kind, [spelled(getattr(value, each.name)) for each in dataclasses.fields(kind)]
    if kind is dict:
        return kind, [spelled(pair) for pair in value.items()]
    if kind in (list, tuple, *wire_types.NAMED_TUPLES):
        return kind, [spelled(each) for each in value]
    assert kind in (type(None), bool, int, float, str, bytes)
    return kind, value.hex() if kind is float else value


def check_decoding(data):
    with contextlib.suppress(MalformedMessageError):
        spelled(decode(data))


@fuzz
@given(MESSAGES)
@example(outputs.Logprob(np.float32(-0.5), 2**64, "\ud800"))
def test_a_message_comes_back_as_it_was(message):
    assert spelled(decode(encode(message))) == spelled(message)


@pytest.mark.parametrize("kind", RECORDS)
@settings(fuzz, max_examples=10)
@given(st.data())
def test_every_field_of_a_record_comes_back(kind, data):
    record = data.draw(records(kind, PLAIN))
    assert spelled(decode(encode(record))) == spelled(record)


@fuzz
@given(st.binary(max_size=64))
def test_any_bytes_give_a_value_or_our_error(data):
    check_decoding(data)


@fuzz
@given(MESSAGES, st.integers(0), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_message_gives_a_value_or_our_error(message, place, cut, added):
    data = encode(message)
    place %= len(data)
    check_decoding(data[:place] + added + data[place + cut :])


@fuzz
@given(
    st.sampled_from(sorted(wire_types.BUILDERS)),
    st.lists(
        st.sampled_from(["<i4", "|b1", "|O", bytes(8), -1, 0, 2, 2**62]) | MESSAGES, max_size=8
    ),
)
def test_a_known_type_with_any_parts_gives_a_value_or_our_error(name, parts):
    check_decoding(encode({None: [*parts, name]}))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        encode(1) + b"\0",
        pickle.dumps(np.array([None], object), protocol=5),
        encode({None: ["|O", bytes(8), 1, "ndarray"]}),
        encode({None: ["<i4", bytes(4), 2**40, "ndarray"]}),
        encode({None: ["true", "os.system"]}),
        encode({None: [1, "RequestOutput"]}),
        encode({None: None}),
        msgpack.packb(msgpack.Timestamp(1)),
        msgpack.packb(msgpack.ExtType(1, b"")),
        b"\x91" * 100_000 + b"\0",  # Lists in lists.
        b"\xdd\xff\xff\xff\xff",  # A list that claims 4 billion items.
    ],
    ids=lambda data: data[:12].hex(),
)
def test_what_is_not_a_message_is_refused_in_one_line(data):
    with pytest.raises(MalformedMessageError, match=r"\Ait sent a message that cannot be read.*\Z"):
        decode(data)


@pytest.mark.parametrize("value", [{1}, np.array([None]), np.array(["a"]), 1j, range(3)], ids=str)
def test_other_types_are_not_sent(value):
    with pytest.raises(TypeError, match="cannot be sent between hosts"):
        encode([value])


def test_outputs_are_fit_for_a_caller():
    kinds = {each for each in vars(outputs).values() if dataclasses.is_dataclass(each)}
    assert kinds == set(wire_types.DATACLASSES)
    assert decode(encode(outputs.PoolingOutput(np.ones(3)))).data.flags.writeable
    assert decode(encode(np.array(["a prompt"])[0])) == "a prompt"
