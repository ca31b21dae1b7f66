"""The requests behind each of `LLM`'s pooling methods. All prompts are checked first."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_engine.errors import InvalidInputError
from jax_engine.inputs.pooling_texts import EncodedText
from jax_engine.inputs.prompts import check_each, once_per_object, one_for_each
from jax_engine.outputs import PoolingOutput, PoolingRequestOutput
from jax_engine.pooling_params import PoolingParams
from jax_engine.requests.pooling.factory import PoolingFactory, PoolingSettings
from jax_engine.requests.pooling.request import PoolingRequest, unit_length
from jax_engine.utils import checks
from jax_engine.utils.display import Results

Params = PoolingParams | Sequence[PoolingParams] | None

_METHODS = {
    "embed": "embed()",
    "classify": "classify()",
    "token_embed": "encode(pooling_task='token_embed')",
    "token_classify": "encode(pooling_task='token_classify')",
}


def methods_of(factory: PoolingFactory) -> str:
    return " or ".join(_METHODS[task] for task in factory.tasks)


def prepare(
    factory: PoolingFactory,
    task: str | None,  # None is the model's own.
    items: list[Any],
    params: Params,
    keep: int | None,
    *,
    encode: Callable[[Any, int | None], EncodedText] | None = None,
    use_activation: bool | None = None,  # Like `keep`, for `params` that leave it at None.
    prompt_name: str | None = None,
) -> list[PoolingRequest]:
    task = factory.default_task if task is None else task
    if checks.one_of(*_METHODS)("pooling_task", task) not in factory.tasks:
        raise InvalidInputError(f"this model cannot do {task!r}: use {methods_of(factory)}")
    shared = PoolingParams(
        truncate_prompt_tokens=keep, use_activation=use_activation, prompt_name=prompt_name
    )

    @once_per_object
    def settings_of(given: object) -> PoolingSettings:
        if not isinstance(given, PoolingParams):
            checks.refuse("pooling_params", "a PoolingParams", given)
        own = {name: value for name, value in vars(given).items() if value is not None}
        return factory.settings(task, dataclasses.replace(shared, **own))

    def check(item: Any, given: object) -> tuple[EncodedText, PoolingSettings]:
        settings = settings_of(given)
        limit = settings.truncate_prompt_tokens
        if encode is not None:
            return encode(item, limit), settings
        return factory.texts.encode(item, limit, settings.prefix), settings

    each = one_for_each(items, shared if params is None else params, "pooling_params")
    return [factory.create(*checked) for checked in check_each(check, items, each)]


def reward_requests(
    factory: PoolingFactory, items: list[Any], params: Params, keep: int | None
) -> list[PoolingRequest]:
    """A classifier's reward is its raw score. A token or step model has one for each position."""
    task = factory.default_task
    if factory.pooler.task != "classify":
        raise InvalidInputError("this model has no reward head: use embed()")
    activates = bool(factory.config.use_activation) if task == "classify" else None
    return prepare(factory, task, items, params, keep, use_activation=activates)


@dataclasses.dataclass(frozen=True)
class ScoreCall:
    """One `score` call: pairs for a cross-encoder, or the cosines of an embedding model."""

    factory: PoolingFactory
    queries: list[Any]
    documents: list[Any]

    def requests(
        self, params: Params, keep: int | None, template: str | None
    ) -> list[PoolingRequest]:
        factory, queries, documents = self.factory, self.queries, self.documents
        if len(queries) not in (1, len(documents)):
            raise InvalidInputError(
                f"there are {len(queries)} queries for {len(documents)} documents: "
                "give 1 or as many"
            )
        if factory.pooler.task == "embed":
            if template is not None or isinstance(params, list | tuple):
                raise InvalidInputError(
                    "an embedding model scores by cosine, with no chat_template and one "
                    "pooling_params"
                )
            texts = [*queries, *documents] if documents else []
            return prepare(factory, "embed", texts, params, keep)

        if factory.width != 1:
            raise InvalidInputError(
                f"score needs a model with one label, and this one has {factory.width}: "
                "use classify()"
            )
        template = checks.optional(checks.nonempty_text)("chat_template", template)

        def encode(pair: tuple[Any, Any], keep: int | None) -> EncodedText:
            if template is not None:
                return factory.texts.encode_with_template(*pair, keep, template)
            return factory.texts.encode_pair(*pair, keep, joins=bool(factory.pooler.label_tokens))

        pairs = [(queries[i % len(queries)], document) for i, document in enumerate(documents)]
        return prepare(factory, "classify", pairs, params, keep, encode=encode)

    def scores(self, results: list[PoolingRequestOutput]) -> list[PoolingRequestOutput]:
        if self.factory.pooler.task != "embed":
            return results
        count = len(self.queries)
        return Results(_cosine(results[i % count], each) for i, each in enumerate(results[count:]))


def _cosine(query: PoolingRequestOutput, document: PoolingRequestOutput) -> PoolingRequestOutput:
    value = unit_length(query.outputs.data) @ unit_length(document.outputs.data)
    return dataclasses.replace(
        document,
        prompt_token_ids=query.prompt_token_ids + document.prompt_token_ids,
        outputs=PoolingOutput(np.array([value])),
        error=query.error or document.error,
    )
