"""The bookkeeping of the KV pool: who holds which page, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def page_hash(previous: bytes, tokens: "array[int]") -> bytes:
    """Names a full page by all the tokens up to its end. No prompt can be made to collide."""
    return hashlib.sha256(previous + tokens.tobytes()).digest()


class PagePool:
    """A page is free, held by requests, or idle: held by none but kept for its content."""

    def __init__(self, num_pages: int) -> None:
        self._holders = [0] * num_pages
        self._free = list(reversed(range(num_pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        pages = []
        for digest in hashes:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the `shared` pages and `count` new ones, or none if there are too few."""
        if count + sum(page in self._idle for page in shared) > self.num_available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._take_unused() for _ in range(count))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._hash_of:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._hash_of[page] = digest

    def forget(self, pages: Iterable[int]) -> None:
        """Takes pages out of the prefix cache."""
        for page in pages:
            if page in self._hash_of:
                del self._page_of[self._hash_of.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)

    def forget_all(self) -> None:
        self.forget(list(self._hash_of))

    def _take_unused(self) -> int:
        if not self._free:
            self.forget([next(iter(self._idle))])
        return self._free.pop()
