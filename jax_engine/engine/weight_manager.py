import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from flax import nnx

from jax_engine.config.source import ModelSource
from jax_engine.engine.core import EngineCore
from jax_engine.errors import InvalidInputError, JaxEngineError, ModelError
from jax_engine.loaders import known_mappings, updates
from jax_engine.loaders.checkpoint import Contents
from jax_engine.loaders.containers.arrays import open_arrays
from jax_engine.loaders.containers.tensors import Tensor
from jax_engine.loaders.containers.weight_files import open_tensors
from jax_engine.loaders.description import ModelDescription
from jax_engine.loaders.mapping import Mapper
from jax_engine.loaders.pooler_tensors import add_dense_modules, locate_pooler
from jax_engine.loaders.quantization import read_scheme
from jax_engine.options import EngineOptions
from jax_engine.pallas_kernels.settings import own_settings
from jax_engine.runner.runner import ModelRunner
from jax_engine.utils import checks
from jax_engine.weight_rule import check_mapping

# What is done once no request is open. Each method checks its arguments, and returns one.
IdleTask = Callable[[EngineCore], None]


class WeightManager:
    """Replaces an engine's weights, and puts them to sleep, between requests."""

    def __init__(self, source: ModelSource, options: EngineOptions, runner: ModelRunner) -> None:
        self.is_asleep = False
        self._source, self._options, self._runner = source, options, runner
        self._missing: set[str] = set()  # Dropped, or changed by an update that did not finish.

    def check_ready(self) -> None:
        if self.is_asleep:
            raise JaxEngineError("this engine is asleep: call wake_up()")
        self._check_complete()

    def update(
        self, source: Any, mapping: object, check: Callable[[Contents], None] | None = None
    ) -> IdleTask:
        """`check` sees each piece before it is written."""
        given = self._options.weight_mapping if mapping is None else mapping
        config = self._source.description.config
        with own_settings():
            rules = known_mappings.resolve(check_mapping("mapping", given or []), config)
            pieces = self._open(source, Mapper(self._runner.config.spec, rules) if rules else None)

        def update(engine: EngineCore) -> None:
            written: set[str] = set()
            try:
                for contents in pieces:  # The caller's generator runs under the caller's settings.
                    with self._changing(engine):
                        if check is not None:
                            check(contents)
                        written |= contents.names
                        self._missing |= contents.names
                        self._runner.store.write(contents)
                    del contents  # So that a piece is gone before the next is made.
            except BaseException:
                self._missing |= self._runner.store.lost_names()
                raise
            if not (self.is_asleep or self._missing - written):
                with own_settings():
                    self._runner.attach()
            self._missing -= written

        return update

    def sleep(self, level: int) -> IdleTask:
        if checks.integer()("level", level) not in (1, 2):
            checks.refuse("level", "1, which keeps the weights on the host, or 2", level)

        def sleep(engine: EngineCore) -> None:
            with self._changing(engine):
                self.is_asleep = True
                self._runner.reset()
                try:
                    self._runner.store.leave_devices(keep=level == 1)
                finally:
                    self._missing |= self._runner.store.lost_names()

        return sleep

    def wake_up(self, _engine: EngineCore) -> None:
        if self.is_asleep:
            self._check_complete()
            with own_settings():
                self._runner.attach()
            self.is_asleep = False

    @contextlib.contextmanager
    def _changing(self, engine: EngineCore) -> Iterator[None]:
        with own_settings():
            engine.forget()
            self._runner.detach()
            yield

    def _check_complete(self) -> None:
        if self._missing:
            raise JaxEngineError(
                f"{len(self._missing)} tensors, such as {min(self._missing)}, were dropped by "
                "sleep(level=2) or left by an update that failed: give them to update_weights()"
            )

    def _open(self, source: Any, mapper: Mapper | None) -> Iterable[Contents]:
        """All that can be checked without consuming an iterator is checked now."""
        if isinstance(source, str | os.PathLike):
            return [self._open_folder(checks.path("source", source), mapper)]
        if isinstance(source, nnx.Module):
            source = nnx.state(source, nnx.Param)
        if hasattr(source, "state_dict"):
            source = source.state_dict()
        if (
            not isinstance(source, Iterable)
            or isinstance(source, bytes)
            or hasattr(source, "shape")
        ):
            checks.refuse("source", "a mapping of names to arrays, a module or a folder", source)
        if not isinstance(source, Collection):
            return self._open_each(source, mapper)
        pieces = [source] if isinstance(source, Mapping) else map(_as_mapping, source)
        return [self._open_arrays({key: each[key] for each in pieces for key in each}, mapper)]

    def _open_each(self, pieces: Iterable[Any], mapper: Mapper | None) -> Iterator[Contents]:
        is_empty = True
        for contents in map(self._open_arrays, map(_as_mapping, pieces), itertools.repeat(mapper)):
            is_empty = False
            yield contents
            del contents
        if is_empty:
            raise InvalidInputError("the new weights are empty: was the iterator used up before?")

    def _open_arrays(self, arrays: Mapping[Any, Any], mapper: Mapper | None) -> Contents:
        if not (named := list(open_arrays(arrays))):
            raise InvalidInputError("the new weights are empty")
        with own_settings():
            own = mapper(named).by_name.items() if mapper else named
            return self._check(own, self._source.description, whole=False)

    def _open_folder(self, name: str, mapper: Mapper | None) -> Contents:
        files = dataclasses.replace(self._source.files, name=name, revision=None)
        description, location = self._source.description, self._options.pt_load_map_location
        is_model = (files.folder / "config.json").exists()
        if is_model:
            options = dataclasses.replace(
                self._options, revision=None, lora=None, speculative_config=None
            )
            description = ModelSource(name, options).description
            _check_same_model(name, description, self._source.description)
        tensors = open_tensors(files, "auto", location)
        tensors = mapper(tensors.by_name.items()) if mapper else tensors
        if is_model and description.spec.pooler is not None:
            add_dense_modules(description.spec.pooler, tensors, files, location)
        return self._check(tensors.by_name.items(), description, whole=is_model)

    def _check(
        self, named: Collection[tuple[str, Tensor]], description: ModelDescription, *, whole: bool
    ) -> Contents:
        model = self._runner.config.model
        tensors = updates.as_loaded(model.spec, named)
        scheme = read_scheme(description.config, model.spec, description.quantization)
        if scheme is not None:
            scheme.prepare(tensors)
        if model.spec.pooler is not None:
            locate_pooler(model.spec, tensors, self._source.token_id)
        contents = updates.find_changes(model, tensors, scheme, whole=whole)
        if model.tower is None:
            return contents
        tower = updates.find_tower_changes(model, named, scheme)
        return Contents(contents.matrices | tower.matrices, contents.vectors | tower.vectors)


def _as_mapping(piece: Any) -> Mapping[Any, Any]:
    if isinstance(piece, tuple | list) and len(piece) == 2 and isinstance(piece[0], str):
        return {piece[0]: piece[1]}
    if not isinstance(piece, Mapping):
        checks.refuse("a piece of the weights", "a mapping or a (name, array) pair", piece)
    return piece


def _check_same_model(name: str, new: ModelDescription, loaded: ModelDescription) -> None:
    for field in dataclasses.fields(new.spec):
        # The tensors have the last word on the first two.
        if field.name in ("checkpoint_dtype", "tied_head", "drafter", "vision"):
            continue
        if getattr(new.spec, field.name) != getattr(loaded.spec, field.name):
            raise ModelError(
                f"{name} is another model: its config.json differs in its {field.name}, and only "
                "weights can be replaced"
            )
