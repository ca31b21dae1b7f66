"""Turns texts, and pairs of them, into a pooling model's token ids."""

import copy
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_engine.errors import InvalidInputError, PromptTooLongError, first_line
from jax_engine.inputs import clipping
from jax_engine.inputs.prompts import PromptEncoder, parse_prompt
from jax_engine.utils import checks

# Unless it is to be truncated, a text with more characters for each token is not even tokenized.
_MOST_CHARACTERS_PER_TOKEN = 256
_SLOW_CHARACTERS = 100_000


class EncodedText(NamedTuple):
    """The token ids of a pooling model's text, or of a pair of texts."""

    ids: list[int]
    second_text: int | None = None  # Where the tokens of type id 1 begin.
    cache_salt: str | None = None


class TextEncoder:
    """Tokenizes a pooling model's inputs. `keep` is the request's `truncate_prompt_tokens`."""

    def __init__(self, prompts: PromptEncoder, *, prefix: str, lower_case: bool) -> None:
        self._prompts, self._prefix, self._lower_case = prompts, prefix, lower_case
        self._truncating = threading.Lock()  # A tokenizer keeps its truncation as state.
        # Long texts use a copy of it, one at a time, so that short ones never wait for them.
        self._slow_lane = threading.Lock()
        self._slow_tokenizer: Any = None

    def encode(self, prompt: object, keep: int | None, prefix: str | None = None) -> EncodedText:
        """A `prefix` replaces the model's default one."""
        keep = self._resolved(keep)
        text, ids, salt = parse_prompt(prompt)
        if ids is None:
            text = (self._prefix if prefix is None else prefix) + checks.text("the prompt", text)
            return self._tokenize(keep, text)._replace(cache_salt=salt)
        if prefix is not None:
            raise InvalidInputError("prompt_name applies to texts, and not to token ids")
        if isinstance(ids, list):  # Before the slower check of each id.
            self._check_length(len(ids := ids[:keep]))
        return self._checked(
            EncodedText(checks.token_ids("prompt_token_ids", ids)[:keep], None, salt)
        )

    def encode_pair(
        self, query: object, document: object, keep: int | None, *, joins: bool
    ) -> EncodedText:
        """If it `joins` them, the two are one text, as a language model reads them."""
        texts = _text_of("the query", query), _text_of("the document", document)
        return self._tokenize(self._resolved(keep), *(["".join(texts)] if joins else texts))

    def encode_with_template(
        self, query: object, document: object, keep: int | None, template: str
    ) -> EncodedText:
        """Truncation shortens the document, because the template's ending asks the question."""
        tokenizer, keep = self._prompts.require_tokenizer("score"), self._resolved(keep)
        query, document = _text_of("the query", query), _text_of("the document", document)
        query, document = self._clipped(keep, query, document, keep_end=False)
        while True:
            messages = [
                {"role": "query", "content": query},
                {"role": "document", "content": document},
            ]
            try:
                text = tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False
                )
            except Exception as error:  # A template is a program, and can raise anything.
                raise InvalidInputError(
                    f"the score template failed: {first_line(error)}"
                ) from error
            ids, _ = self._call(text, add_special_tokens=False)
            if keep is None or len(ids) <= keep:
                return self._checked(EncodedText(ids))
            if not document:
                raise InvalidInputError(
                    f"the query and the template take {len(ids)} tokens, and "
                    f"truncate_prompt_tokens keeps {keep}"
                )
            own, _ = self._call(document, add_special_tokens=False)
            shorter = str(tokenizer.decode(own[: keep - len(ids)]))
            document = shorter if len(shorter) < len(document) else document[:-1]

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._call(checks.text("the prompt", text), add_special_tokens=add_special_tokens)[0]

    def _tokenize(self, keep: int | None, *texts: str) -> EncodedText:
        side = self._prompts.require_tokenizer("a text prompt").truncation_side
        texts = self._clipped(keep, *texts, keep_end=side == "left")
        texts = tuple(text.lower() for text in texts) if self._lower_case else texts
        ids, types = self._call(*texts, truncation=keep is not None, max_length=keep)
        if keep is not None and len(ids) > keep:
            raise InvalidInputError(f"truncate_prompt_tokens={keep} leaves no room for any text")
        return self._checked(EncodedText(ids, types.index(1) if 1 in types else None))

    def _call(self, *texts: Any, **settings: Any) -> tuple[list[int], list[int]]:
        """The ids of a text or a pair, and their types if the tokenizer gives any."""
        tokenizer, turn = self._prompts.require_tokenizer("a text prompt"), self._truncating
        if sum(map(len, texts)) > _SLOW_CHARACTERS:
            with turn:
                if self._slow_tokenizer is None:
                    self._slow_tokenizer = copy.deepcopy(tokenizer)
            tokenizer, turn = self._slow_tokenizer, self._slow_lane
        # In lists, because transformers reads an empty second text as none.
        lists = [[text] for text in texts]
        with turn:
            batch = tokenizer(*lists, return_attention_mask=False, verbose=False, **settings)
        return batch["input_ids"][0], batch.get("token_type_ids", [[]])[0]

    def _resolved(self, keep: int | None) -> int | None:
        most = self._prompts.max_model_len
        if keep is not None and keep > most:
            raise InvalidInputError(
                f"truncate_prompt_tokens is {keep}, but max_model_len is {most}"
            )
        return most if keep == -1 else keep

    def _clipped(self, keep: int | None, *texts: str, keep_end: bool) -> tuple[str, ...]:
        """Drops what truncation would surely drop. Without truncation, such a text is refused."""

        def count(text: str) -> int:
            return len(self._call(text, add_special_tokens=False)[0])

        most, characters = self._prompts.max_model_len, sum(map(len, texts))
        if keep is not None or characters <= _MOST_CHARACTERS_PER_TOKEN * most:
            parts = tuple(clipping.clip(t, keep or most, count, keep_end=keep_end) for t in texts)
            if keep is not None or parts == texts:
                return parts
        raise self._too_long(f"{characters} characters")

    def _checked(self, tokens: EncodedText) -> EncodedText:
        self._check_length(len(tokens.ids))
        checks.in_vocabulary("the prompt", tokens.ids, self._prompts.vocab_size)
        return tokens

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidInputError("the prompt is empty, and this model needs at least one token")
        if length > self._prompts.max_model_len:
            raise self._too_long(f"{length} tokens")

    def _too_long(self, amount: str) -> PromptTooLongError:
        return PromptTooLongError(
            f"the prompt has {amount}, but max_model_len is {self._prompts.max_model_len} tokens: "
            "pass truncate_prompt_tokens=-1 to keep as many as fit"
        )


def _text_of(name: str, value: object) -> str:
    if isinstance(value, Mapping) and set(value) == {"prompt"}:
        value = value["prompt"]
    return checks.text(name, value)
