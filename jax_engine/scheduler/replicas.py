"""Data parallelism: a scheduler and a cache for each replica, behind one queue."""

from jax_engine.kv_cache.manager import KVCacheManager
from jax_engine.scheduler.scheduler import Scheduler
from jax_engine.scheduler.sequence import Chunk, SchedulerOutput, Sequence
from jax_engine.scheduler.waiting import WaitingQueue

# A replica is much busier than another if it has more sequences by this much of its slots, or by 4.
_IMBALANCE, _LEAST_IMBALANCE = 1 / 8, 4


class ReplicaSchedulers:
    """Has the methods of a `Scheduler`. All the replicas take each step together.

    A sequence is routed only when some replica has room, so that its choice knows the latest loads
    and prefixes, and so that the replicas finish a batch together.
    """

    def __init__(self, replicas: list[Scheduler]) -> None:
        self.replicas, self.config = replicas, replicas[0].config
        self._unrouted = WaitingQueue()

    @property
    def num_running(self) -> int:
        return sum(each.num_running for each in self.replicas)

    @property
    def queues(self) -> list[WaitingQueue]:
        return [self._unrouted, *(each.waiting for each in self.replicas)]

    @property
    def num_preemptions(self) -> int:
        return sum(each.num_preemptions for each in self.replicas)

    @property
    def caches(self) -> list[KVCacheManager]:
        return [each.cache for each in self.replicas]

    def add(self, seq: Sequence) -> None:
        self._unrouted.add(seq)

    def schedule(self) -> SchedulerOutput:
        if self._unrouted:
            self._route()
        return SchedulerOutput.joined([each.schedule() for each in self.replicas])

    def pause(self, chunk: Chunk) -> Chunk:
        return self._of(chunk.seq).pause(chunk)

    def resume(self, seq: Sequence) -> None:
        self._of(seq).resume(seq)

    def complete(self, chunk: Chunk, tokens: list[int]) -> None:
        self._of(chunk.seq).complete(chunk, tokens)

    def retry_without_drafts(self, chunk: Chunk) -> None:
        self._of(chunk.seq).retry_without_drafts(chunk)

    def finish(self, seq: Sequence, *, tainted: bool = False) -> None:
        if seq.replica is None:
            self._unrouted.discard(seq)
        else:
            self._of(seq).finish(seq, tainted=tainted)

    def _of(self, seq: Sequence) -> Scheduler:
        assert seq.replica is not None
        return self.replicas[seq.replica]

    def _route(self) -> None:
        """To the replica with the longest prefix, of those that are not much busier than any."""
        slots = self.config.max_num_seqs
        loads = [each.num_running + len(each.waiting) for each in self.replicas]
        if min(loads) >= slots:
            return
        imbalance = max(_IMBALANCE * slots, _LEAST_IMBALANCE)
        # The prompts that a replica has been given, and has not begun, by their last blocks.
        queued = [{x.block_hashes[-1] for x in r.waiting if x.block_hashes} for r in self.replicas]
        while self._unrouted and min(loads) < slots:
            seq, ranks = next(iter(self._unrouted)), {}
            for number, (cache, load) in enumerate(zip(self.caches, loads, strict=True)):
                if load < min(loads) + imbalance:
                    ranks[number] = -cache.count_shared(seq, queued[number]), load
            seq.replica = number = min(ranks, key=ranks.__getitem__)
            self._unrouted.admit(seq)
            self.replicas[number].waiting.put_back(seq)  # It keeps its rank.
            loads[number] += 1
            queued[number].update(seq.block_hashes[-1:])
