"""Any file gives a result or one of our errors."""

import contextlib
import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jax_engine import InvalidInputError, ModelError, SamplingParams, StructuredOutputsParams
from jax_engine.loaders.containers.safetensors import open_safetensors
from jax_engine.loaders.containers.tensors import FLOATS
from jax_engine.serving.cli.files.prompts import Line, parse, read_lines
from jax_engine.serving.cli.files.results import open_results
from tests.support.fuzzing import fuzz

SCALARS = st.one_of(
    st.sampled_from([None, True, False, 0, 1, -1, 4.0, 2**63, 2**64, 10**400, "\ud800", "7"]),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
)
KEYS = st.sampled_from(["role", "content", "5", "9" * 5000]) | st.text(max_size=3)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@contextlib.contextmanager
def or_refused(kind=InvalidInputError):
    try:
        yield
    except kind as error:
        assert "\n" not in str(error)  # noqa: PT017  Success is as good.


def spliced(data, edits):
    for place, removed, added in edits:
        place %= len(data) + 1
        data = data[:place] + added + data[place + removed :]
    return data


EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 4), st.binary(max_size=4)), max_size=2
)
BITS = {"F32": 32, "BF16": 16, "F8_E4M3": 8, "F8_E5M2": 8, "BOOL": 8, "I64": 64, "C64": 64, "F4": 4}


def safetensors_file(header, size):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


@st.composite
def safetensors_files(draw):
    """Valid but for a change or two, so that many get past the library's own check."""
    header, end = {}, 0
    for name in draw(st.lists(st.text(max_size=3), max_size=3, unique=True)):
        dtype = draw(st.sampled_from(list(BITS)))
        odd = st.sampled_from([[1] * 70, [0, 2**62, 2], [0, 2**64 - 1]])
        shape = draw(st.lists(st.integers(0, 3), max_size=3) | odd)
        start, end = end, end + math.prod(shape) * BITS[dtype] // 8
        entry = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        change = draw(st.integers(0, 12))
        if change == 12:
            entry[draw(st.sampled_from([*entry, "other"]))] = draw(VALUES)
        forms = {10: list(entry.values()), 11: {**entry, "dtype": {dtype: None}}}
        header[name] = forms.get(change, entry)
    if draw(st.booleans()):
        header["__metadata__"] = draw(st.just({"format": "pt"}) | VALUES)
    return spliced(safetensors_file(header, end), draw(st.just([]) | EDITS))


@fuzz
@given(data=safetensors_files() | st.binary(max_size=30))
@example(data=safetensors_file({"a": ["F32", [1], [0, 4]]}, 4))
@example(
    data=safetensors_file({"a": {"dtype": "F32", "shape": [1] * 70, "data_offsets": [0, 4]}}, 4)
)
def test_safetensors_headers(folder, data):
    (path := folder / "model.safetensors").write_bytes(data)
    with or_refused(ModelError):
        for _, tensor in open_safetensors(path):
            assert isinstance(tensor.dtype, str)
            if tensor.dtype in FLOATS:
                values = tensor[()]
                assert (values.shape, values.dtype) == (tensor.shape, np.dtype(tensor.dtype))


def names_of(kind):
    return [field.name for field in dataclasses.fields(kind)]


@st.composite
def prompt_lines(draw):
    messages = st.just([{"role": "user", "content": "a"}])
    line = {
        draw(st.sampled_from(["prompt", "prompt_token_ids", "messages"])): draw(messages | VALUES)
    }
    keys = st.sampled_from([*names_of(SamplingParams), "cache_salt", "tools", "prompt", "id"])
    line |= draw(st.dictionaries(keys, VALUES, max_size=2))
    if draw(st.integers(0, 4)) == 4:
        keys = st.sampled_from([*names_of(StructuredOutputsParams), "xml"])
        line["structured_outputs"] = draw(st.dictionaries(keys, VALUES, max_size=2))
    return json.dumps(line)


@st.composite
def prompt_files(draw):
    lines = draw(st.lists(prompt_lines() | VALUES.map(json.dumps) | st.text(), max_size=3))
    text = draw(st.sampled_from(["\n", "\r\n", "\r"])).join(lines)
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    return spliced(text.encode(encoding), draw(st.just([]) | EDITS))


def check_and_record(line, folder):
    """What the command does with a line, but for the engine's part."""
    with or_refused():
        task = parse(line, as_chat=line.number % 2 == 0)
        task.params(SamplingParams(), None)
        (output := folder / "out.jsonl").unlink(missing_ok=True)
        with open_results(str(output), "same") as results:
            results.write(line.number, "key", {"input": task.given})
        with open_results(str(output), "same") as results:
            assert results.done == {"key"}


@fuzz
@given(
    data=prompt_files() | st.binary(max_size=30), name=st.sampled_from(["a.jsonl", "a.txt", "a"])
)
def test_files_of_prompts(folder, data, name):
    (folder / name).write_bytes(data)
    with or_refused():
        for line in read_lines(str(folder / name)):
            check_and_record(line, folder)


@fuzz
@given(text=prompt_lines())
@example(text=json.dumps({"prompt": "a", "logit_bias": {"5": 10**400}}))
@example(text=json.dumps({"prompt": "a", "logit_bias": {"9" * 5000: 1}}))
def test_lines_of_prompts(folder, text):
    check_and_record(Line(1, text, True), folder)


def test_a_line_that_is_nearly_too_deep_for_python(folder):
    for depth in range(800, 1000):
        text = f'{{"prompt": "a", "id": {"[" * depth}{"]" * depth}}}'
        check_and_record(Line(1, text, True), folder)


@fuzz
@given(
    records=st.lists(
        VALUES
        | st.fixed_dictionaries(
            {"line": st.just(1), "key": VALUES, "settings": st.just("same")},
            optional={"model": VALUES},
        ),
        max_size=3,
    ),
    edits=EDITS,
)
def test_files_of_results(folder, records, edits):
    data = spliced("\n".join(map(json.dumps, records)).encode(), edits)
    (path := folder / "earlier.jsonl").write_bytes(data)
    with or_refused(), open_results(str(path), "same"):
        pass
    assert path.read_bytes().startswith(data[: data.rfind(b"\n") + 1])  # No whole line is lost.
