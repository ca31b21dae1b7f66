"""Which adapter is in which of the device's slots. All the replicas share them."""

from collections import Counter, OrderedDict

from jax_engine.scheduler.sequence import PackedAdapter, Sequence


class LoraSlots:
    """An adapter stays in its slot until another needs it, least recently used first."""

    def __init__(self, count: int, patience: int) -> None:
        self._count = count
        self._slots = OrderedDict[str, int]()  # By digest.
        self._users = Counter[str]()
        self._loads: list[tuple[int, PackedAdapter]] = []
        # Others may pass a sequence that waits for a slot, but only `patience` of them.
        self._waiting: Sequence | None = None
        self._patience, self._passes = patience, 0

    def admits(self, seq: Sequence) -> bool:
        if seq.adapter is None:
            return True
        if self._waiting not in (None, seq) and self._passes >= self._patience:
            return False
        if seq.adapter.digest in self._users or len(self._users) < self._count:
            return True
        if self._waiting is None:
            self._waiting, self._passes = seq, 0
        return False

    def hold(self, seq: Sequence) -> None:
        if (adapter := seq.adapter) is None:
            return
        if adapter.digest not in self._slots:
            slot = len(self._slots)
            if slot == self._count:
                slot = self._slots.pop(next(x for x in self._slots if x not in self._users))
            self._slots[adapter.digest] = slot
            self._loads.append((slot, adapter))
        self._users[adapter.digest] += 1
        self._waiting, self._passes = (
            None if seq is self._waiting else self._waiting,
            self._passes + 1,
        )
        seq.lora_slot = self._slots[adapter.digest]

    def release(self, seq: Sequence) -> None:
        if seq is self._waiting:
            self._waiting = None
        if seq.adapter is not None and seq.lora_slot is not None:
            self._users -= Counter([seq.adapter.digest])
            self._slots.move_to_end(seq.adapter.digest)
            seq.lora_slot = None

    def take_loads(self) -> tuple[tuple[int, PackedAdapter], ...]:
        loads, self._loads = tuple(self._loads), []
        return loads
