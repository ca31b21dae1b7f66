"""/tokenize and /detokenize."""

from starlette.responses import Response

from jax_engine.serving.core import limits
from jax_engine.serving.core.chat import render
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.service import RequestHandle
from jax_engine.serving.http.bodies import DetokenizeBody, TokenizeBody
from jax_engine.serving.http.encoding import Json, json_response


async def tokenize(handle: RequestHandle, body: TokenizeBody) -> Response:
    """Clients use it to count tokens, so the text may be longer than `max_model_len`."""
    body.other_fields()
    if (body.prompt is None) == (not body.messages):
        raise invalid("give either prompt or messages")
    text = await render(handle, body) if body.prompt is None else body.prompt
    limits.check_conversion(text, handle.llm.max_model_len)
    adds = not body.messages if body.add_special_tokens is None else body.add_special_tokens
    ids = await handle.llm.tokenize(text, add_special_tokens=adds)

    def build() -> Json:
        tokenizer = handle.llm.get_tokenizer()
        return {
            "count": len(ids),
            "max_model_len": handle.llm.max_model_len,
            "tokens": ids,
            "token_strs": tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None,
        }

    return await json_response(build)


async def detokenize(handle: RequestHandle, body: DetokenizeBody) -> Response:
    body.other_fields()
    limits.check_conversion(body.tokens, handle.llm.max_model_len)
    size = handle.llm.info.vocab_size
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < size:
        raise invalid(f"tokens must be from 0 to {size - 1}", "tokens")
    return await json_response(lambda: {"prompt": handle.llm.get_tokenizer().decode(body.tokens)})
