"""Checks a pooling request against the model, and sets up its request."""

import itertools
from array import array
from typing import TYPE_CHECKING, Any, NamedTuple

from jax_engine.errors import InvalidInputError
from jax_engine.inputs.pooling_texts import EncodedText, TextEncoder
from jax_engine.inputs.prompts import PromptEncoder
from jax_engine.pooling_params import PoolerConfig, PoolingParams
from jax_engine.requests.pooling.request import PoolingRequest, Postprocessing
from jax_engine.sampling_params import SamplingParams
from jax_engine.scheduler.sequence import Sequence
from jax_engine.utils import checks

if TYPE_CHECKING:
    from jax_engine.models_flax.layers.heads import PoolerSpec

_NO_SAMPLING = SamplingParams()


class PoolingSettings(NamedTuple):
    """A request's parameters, with the engine's and the model's defaults filled in."""

    finish: Postprocessing
    is_by_token: bool
    step_tag_id: int | None
    truncate_prompt_tokens: int | None
    prefix: str | None  # The named prompt.


class PoolingFactory:
    """Checks pooling parameters against the model, and creates pooling requests."""

    def __init__(
        self, prompts: PromptEncoder, pooler: "PoolerSpec", config: PoolerConfig, hidden_size: int
    ) -> None:
        self.pooler = pooler
        self.texts = TextEncoder(prompts, prefix=pooler.prefix, lower_case=pooler.lower_case)
        self.width = pooler.projections[-1].outputs if pooler.projections else hidden_size
        self.config, self._vocab_size = config, prompts.vocab_size
        self._sequence_pooling = config.seq_pooling_type or pooler.sequence_pooling
        self._token_pooling = config.tok_pooling_type or (
            "STEP" if pooler.pooling == "STEP" else "ALL"
        )
        self._request_ids = itertools.count()
        if pooler.task == "embed" and (config.logit_mean, config.logit_sigma) != (None, None):
            raise InvalidInputError("logit_mean and logit_sigma apply to classifiers only")
        self._columns(PoolingParams())

    @property
    def tasks(self) -> tuple[str, ...]:
        by_token = f"token_{self.pooler.task}"
        return (self.pooler.task, by_token) if self._sequence_pooling else (by_token,)

    @property
    def default_task(self) -> str:
        is_by_token = self.config.tok_pooling_type and not self.config.seq_pooling_type
        return self.tasks[-1 if is_by_token else 0]

    def settings(self, task: str, params: PoolingParams) -> PoolingSettings:
        config, pooler = self.config, self.pooler
        is_by_token = task.startswith("token_")
        is_by_step = is_by_token and (
            self._token_pooling == "STEP" or params.step_tag_id is not None
        )
        if params.step_tag_id is not None and not is_by_token:
            raise InvalidInputError(f"step_tag_id picks tokens, so it does not apply to {task}")

        tag = (
            _first(params.step_tag_id, config.step_tag_id, pooler.step_tag_id)
            if is_by_step
            else None
        )
        if is_by_step and tag is None:
            raise InvalidInputError("STEP pooling needs a step_tag_id")
        checks.in_vocabulary("step_tag_id", [] if tag is None else [tag], self._vocab_size)
        activates = _first(params.use_activation, config.use_activation, pooler.activates)
        finish = Postprocessing(
            columns=self._columns(params, None if is_by_token else pooler.dimensions),
            logit_mean=config.logit_mean or 0,
            logit_sigma=config.logit_sigma or 1,
            activation=pooler.activation if activates else None,
        )
        prefix = None if params.prompt_name is None else self._named_prompt(params.prompt_name)
        return PoolingSettings(finish, is_by_token, tag, params.truncate_prompt_tokens, prefix)

    def create(self, tokens: EncodedText, settings: PoolingSettings) -> PoolingRequest:
        ids, unscored = tokens.ids, range(0)
        kept: list[int] | slice | None = None
        if settings.step_tag_id is not None:
            tags = [position for position, token in enumerate(ids) if token == settings.step_tag_id]
            unscored = range(tags[0], tags[-1] + 1) if tags else range(0)
            kept = [position - unscored.start for position in tags]
        elif settings.is_by_token:
            unscored, kept = range(len(ids)), slice(None)
        elif self._sequence_pooling == "LAST":  # As in transformers, the last that is no padding.
            own = (n for n in range(len(ids), 0, -1) if ids[n - 1] != self.pooler.padding_id)
            ids = ids[: next(own, 1)]
        seq = Sequence(
            tokens=array("i", ids),
            num_prompt_tokens=len(ids),
            max_length=len(ids) + 1,
            params=_NO_SAMPLING,
            noise_key=(0, 0),
            unscored=unscored,
            pools_all_tokens=not settings.is_by_token and self._sequence_pooling != "LAST",
            second_text=tokens.second_text,
            cache_salt=tokens.cache_salt,
        )
        return PoolingRequest(
            request_id=str(next(self._request_ids)),
            seq=seq,
            width=self.width,
            finish=settings.finish,
            kept=kept,
        )

    def _named_prompt(self, name: str) -> str:
        if not (prompts := dict(self.pooler.prompts)):
            raise InvalidInputError("prompt_name needs an embedding model that has named prompts")
        prompt = prompts[checks.one_of(*prompts)("prompt_name", name)]
        if prompt and not self.pooler.pools_prompt:
            raise InvalidInputError("prompt_name is not supported with include_prompt false")
        return prompt

    def _columns(self, params: PoolingParams, default: int | None = None) -> list[int] | slice:
        config, pooler = self.config, self.pooler
        dimensions = params.dimensions or config.dimensions
        columns = _first(params.returned_token_ids, config.returned_token_ids)
        if dimensions is not None and (pooler.task != "embed" or columns is not None):
            raise InvalidInputError("dimensions applies to embeddings, without returned_token_ids")
        if dimensions is not None and dimensions > self.width:
            raise InvalidInputError(f"dimensions is {dimensions}, but the model gives {self.width}")
        if columns is not None and not (columns and max(columns) < self.width):
            raise InvalidInputError(
                f"returned_token_ids must name some of the model's {self.width} outputs"
            )
        return slice(dimensions or default) if columns is None else columns


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
