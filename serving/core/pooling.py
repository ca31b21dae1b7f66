"""The pooling calls of a handle that take more than a prompt."""

from typing import TYPE_CHECKING, Any

from jax_engine import PoolingParams, PoolingRequestOutput
from jax_engine.serving.core.failures import invalid
from jax_engine.serving.core.handle import RequestHandle

if TYPE_CHECKING:
    from jax_engine import AsyncLLM


async def score(
    handle: RequestHandle, queries: list[str], documents: list[str], params: PoolingParams
) -> list[PoolingRequestOutput]:
    llm = handle.llm
    template = handle.options.chat_template if "classify" in llm.supported_tasks else None
    if handle.cache_salt is not None:
        raise invalid("cache_salt is not supported for scoring", "cache_salt")
    options: dict[str, Any] = {
        "pooling_params": params,
        "chat_template": template,
        "priority": handle.priority,
    }
    inputs = max(documents, queries, key=len) if documents else []
    return await handle.pool(inputs, lambda: llm.score(queries, documents, **options))


def labels_of(llm: "AsyncLLM", params: PoolingParams, width: int) -> list[str]:
    """The name of each column of a classifier's result."""
    names = llm.model_info.config.get("id2label") or {}
    columns = params.returned_token_ids or range(width)
    is_known = params.returned_token_ids or len(names) == width
    return [
        str(names.get(str(column), f"LABEL_{column}") if is_known else f"LABEL_{column}")
        for column in columns
    ]
