"""Shows a trainer's arrays as the tensors of a Hugging Face checkpoint. Nothing is copied."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_engine.errors import ModelError
from jax_engine.loaders import naming
from jax_engine.loaders.checkpoint import naming_context
from jax_engine.loaders.containers.tensors import Tensor, Tensors
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.specs import MatrixSpec, Source, VectorSpec
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pallas_kernels.numerics import ceil_div
from jax_engine.weight_rule import FIELD, WeightRule

_PATTERNS = {"layer": "[0-9]+", "expert": "[0-9]+", "name": "[^0-9.].*"}
_NOT_WEIGHTS = re.compile(r"(^|\.)(opt_state|optimizer|rngs|step)(\.|$)")
# What Linen and NNX put around a parameter's path.
_WRAPPING = re.compile(r"^(params\.)+|\.value$")
_LINEN_INDEX = re.compile(r"\b(layers|experts|h)_([0-9]+)\b")


def expected_tensors(spec: ModelSpec) -> dict[str, Source]:
    """Those of its dense checkpoint."""
    model = Decoder(replace(spec, drafter=None, vision=None), naming_context(lambda _: None))
    return {
        name + ".weight" * isinstance(param, MatrixSpec): source
        for param in jax.tree.leaves(model)
        if not (isinstance(param, VectorSpec) and param.is_optional)
        for source in param.sources
        for name in source.names
    }


def find_rule(
    rules: Sequence[WeightRule], name: str, ndim: int
) -> tuple[WeightRule, int, dict[str, str]] | None:
    """The first that fits, which of its sources this is, and the values of its fields."""
    for rule in (each for each in rules if len(each.axes) == ndim):
        for place, source in enumerate(rule.sources):
            if match := _pattern(source).search(name):
                return rule, place, match.groupdict()
    return None


class Mapper:
    """Applies rules for one model. An array that no rule fits keeps its name."""

    def __init__(self, spec: ModelSpec, rules: Sequence[WeightRule]) -> None:
        self._rules, self._expected = rules, expected_tensors(spec)
        self._rename = naming.renamer(spec, ())

    def __call__(self, named: Iterable[tuple[str, Tensor]]) -> Tensors:
        tensors, joined = Tensors(), dict[str, list[Tensor | None]]()
        for given, tensor in named:
            if _NOT_WEIGHTS.search(given):
                continue
            name = _LINEN_INDEX.sub(r"\1.\2", _WRAPPING.sub("", given))
            if (found := find_rule(self._rules, name, len(tensor.shape))) is None:
                tensors.add(self._rename(name), tensor)
                continue
            rule, place, fields = found
            for target, part in self._targets(given, tensor, rule, fields):
                parts = joined.setdefault(target, [None] * len(rule.sources))
                if len(parts) != len(rule.sources) or parts[place] is not None:
                    raise ModelError(f"{given} and another array are both mapped to {target}")
                parts[place] = part
        for target, parts in joined.items():
            if not all(parts):
                raise ModelError(f"{target} is joined from several arrays: give them together")
            tensor = _concatenated([*filter(None, parts)], target)
            is_transposed = target in self._expected and self._expected[target].form == "transposed"
            tensors.add(target, _transposed(tensor) if is_transposed else tensor)
        return tensors

    def _targets(
        self, name: str, tensor: Tensor, rule: WeightRule, fields: dict[str, str]
    ) -> Iterator[tuple[str, Tensor]]:
        sizes = dict(zip(rule.axes, tensor.shape, strict=True))
        if sizes.get("s", len(rule.targets)) != len(rule.targets):
            raise ModelError(f"{name} holds {sizes['s']} parts, and its rule has {rule.targets}")
        for layer, expert in itertools.product(range(sizes.get("l", 1)), range(sizes.get("e", 1))):
            values = {"layer": layer, "expert": expert, **fields}
            targets = [self._rename(each.format(**values)) for each in rule.targets]
            count = sizes.get("s", 1)
            views = [_view(tensor, rule, {"l": layer, "e": expert, "s": s}) for s in range(count)]
            if len(views) < len(targets):
                views = self._split(name, views[0], targets)
            yield from zip(targets, views, strict=True)

    def _split(self, name: str, whole: Tensor, targets: list[str]) -> list[Tensor]:
        if unknown := [each for each in targets if each not in self._expected]:
            raise ModelError(f"{name} is mapped to {unknown[0]}, which the model does not have")
        sizes = [self._expected[each].shape[0] for each in targets]
        if sum(sizes) != whole.shape[0]:
            raise ModelError(f"{name} has {whole.shape[0]} outputs, and its targets have {sizes}")

        def part(first: int, size: int) -> Tensor:
            def read(index: tuple[slice, ...]) -> Any:
                return whole.part(slice(first + index[0].start, first + index[0].stop), *index[1:])

            return replace(whole, shape=(size, *whole.shape[1:]), read=read)

        return list(map(part, itertools.accumulate(sizes, initial=0), sizes))


@functools.cache
def _pattern(source: str) -> re.Pattern[str]:
    parts = FIELD.split(source)  # Text and fields in turn.
    body = (f"(?P<{x}>{_PATTERNS[x]})" if n % 2 else re.escape(x) for n, x in enumerate(parts))
    return re.compile(rf"(?:^|(?<=\.)){''.join(body)}$")


def _view(whole: Tensor, rule: WeightRule, chosen: dict[str, int]) -> Tensor:
    """[outputs, inputs] or [outputs], at one place on each of the other axes."""
    groups = [own for x in "oi" if (own := [n for n, axis in enumerate(rule.axes) if axis == x])]
    order = [*(n for n, axis in enumerate(rule.axes) if axis in chosen), *itertools.chain(*groups)]
    strides = [math.prod(whole.shape[n] for n in group[1:]) for group in groups]

    def read(index: tuple[slice, ...]) -> Any:
        slices = [
            slice(chosen[x], chosen[x] + 1) if x in chosen else slice(None) for x in rule.axes
        ]
        shape, kept = [], []
        for wanted, group, stride in zip(index, groups, strides, strict=True):
            first, stop = wanted.start // stride, ceil_div(wanted.stop, stride)
            slices[group[0]] = slice(first, stop)
            shape.append((stop - first) * stride)
            kept.append(slice(wanted.start - first * stride, wanted.stop - first * stride))
        part = whole.part(*slices)
        part = part if rule.transform is None else rule.transform(part)
        return part.transpose(order).reshape(shape)[tuple(kept)]

    shape = (whole.shape[group[0]] * stride for group, stride in zip(groups, strides, strict=True))
    return replace(whole, shape=tuple(shape), read=read)


def _concatenated(parts: list[Tensor], name: str) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
        raise ModelError(f"the arrays that are joined into {name} differ in their inputs or type")
    edges = list(itertools.accumulate((part.shape[0] for part in parts), initial=0))
    is_on_device = all(part.is_on_device for part in parts)

    def read(index: tuple[slice, ...]) -> Any:
        rows, pieces = index[0], []
        for part, (first, stop) in zip(parts, itertools.pairwise(edges), strict=True):
            if rows.start < stop and first < rows.stop:
                own = slice(max(rows.start - first, 0), rows.stop - first)
                pieces.append(part.part(own, *index[1:]))
        if is_on_device:
            return jnp.concatenate(jax.device_put(pieces, pieces[0].sharding))
        return np.concatenate(pieces)

    shape = edges[-1], *parts[0].shape[1:]
    return replace(parts[0], shape=shape, read=read, is_on_device=is_on_device)


def _transposed(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[::-1], read=lambda index: tensor.read(index[::-1]).T)
