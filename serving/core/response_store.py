"""The responses that `previous_response_id` can name. They are kept in memory, as JSON."""

from http import HTTPStatus

from cachetools import TTLCache

from jax_engine.serving.core.failures import RequestError
from jax_engine.serving.core.options import ServerOptions

_OVERHEAD_BYTES = 512  # Of an entry.


class ResponseStore:
    """Each API key has its own share, so no tenant can read or push out another's responses."""

    def __init__(self, options: ServerOptions) -> None:
        tenants = len(options.api_key or [""])
        share, seconds = options.response_store_bytes // tenants, options.response_store_ttl
        self._caches: list[TTLCache[str, bytes]] = [
            TTLCache(share, seconds, getsizeof=_size) for _ in range(tenants)
        ]

    def put(self, tenant: int, name: str, data: bytes) -> bool:
        """Returns whether it fits. The least recently used make room."""
        if fits := _size(data) <= self._caches[tenant].maxsize:
            self._caches[tenant][name] = data
        return fits

    def get(self, tenant: int, name: str, param: str | None = None) -> bytes:
        if (data := self._caches[tenant].get(name)) is None:
            message = f"the response {name[:100]!r} is unknown, or has expired"
            raise RequestError(HTTPStatus.NOT_FOUND, "response_not_found", message, param)
        return data

    def delete(self, tenant: int, name: str) -> None:
        self.get(tenant, name)
        self._caches[tenant].pop(name, None)

    def expire(self) -> None:
        for cache in self._caches:
            cache.expire()


def _size(data: bytes) -> int:
    return len(data) + _OVERHEAD_BYTES
