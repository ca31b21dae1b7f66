"""A device in plain Python. It reads the real packed batch, and keeps contexts in its pages.

Each token reads, through the page tables, every position that it attends to, and checks that it
belongs to its own context. So a page that is shared, freed or reused at the wrong time is noticed.
A recurrent state is its whole context too.
"""

import collections
import zlib

import numpy as np

from jax_engine.models_flax.layers.delta_net import StateSource, StateTarget
from jax_engine.programs.batch import BatchFormat
from jax_engine.programs.input_batch import InputBatch
from jax_engine.sampling.metadata import row_views
from jax_engine.scheduler.runner_interface import (
    NO_FAULT,
    REJECTED,
    UNTRACED_FAULT,
    StepResult,
    TokenScores,
)
from jax_engine.scheduler.sequence import UNREAD_TOKEN, SchedulerOutput

VOCAB_SIZE = 6
EOS = 0
POISON = VOCAB_SIZE  # A context that holds it gives NaN.
NEVER_WRITTEN = 99


def digest(context):
    return zlib.crc32(bytes(context))


def next_token(context):
    return digest(context) % VOCAB_SIZE


def draft_token(context):
    """A draft model that is right three times in four."""
    return next_token(context) if digest(context) % 4 else 1


def score(context):
    """Stands for the log-probability of the context's last token."""
    return -float(digest(context) % 1000)


class FakeRunner:
    def __init__(self, config, cache):
        fields = (StateSource(), StateTarget()) if cache.has_states else ()
        self.format = BatchFormat(config.max_num_seqs, cache, fields, config.max_rows)
        self.input_batch = InputBatch(self.format)
        has_draft_model = bool(config.speculation and config.speculation.has_draft_model)
        self.cache, self.groups = cache, range(len(cache.groups) - has_draft_model)
        self.events, self.adapters = [], {}
        self.reset()

    def reset(self):
        self.slots = {}  # By pool, page and offset. Like keys, each depends on a whole context.
        self.on_host = {}  # By pool and page.
        self.states = {-1: []}  # By page.
        self.last_tokens = np.full(self.format.max_num_seqs, NEVER_WRITTEN)

    def swap(self, swaps):
        self.events.append("swap")
        copies = collections.Counter()
        for _, to_host, pool, page, host_page in sorted(swaps.tolist(), key=lambda x: -x[1]):
            copies[to_host, pool] += 1
            assert copies[to_host, pool] <= self.cache.swap_pages[pool]
            assert host_page < self.cache.host_pages[pool]
            memory, places = self.slots, [(pool, page, at) for at in range(self.cache.page_size)]
            if self.cache.has_states and pool == len(self.cache.num_pages) - 1:
                memory, places = self.states, [page]
            if to_host:
                self.on_host[pool, host_page] = [memory.get(place) for place in places]
            else:
                memory.update(zip(places, self.on_host[pool, host_page], strict=True))

    def load_adapter(self, slot, parts):
        self.events.append("load")
        self.adapters[slot] = parts

    def start(self, output):
        slots = [chunk.seq.lora_slot for chunk in output.chunks]
        assert slots == sorted(slots, key=lambda slot: 99 if slot is None else slot)
        for seq in (chunk.seq for chunk in output.chunks):
            assert self.adapters.get(seq.lora_slot) == (seq.adapter and seq.adapter.parts)
        self.events.append("start")
        return FakeStep(self, output)


class FakeStep:
    def __init__(self, runner, output):
        self.output, self.runner, self.drafted = output, runner, {}
        assert sum(len(c.positions) for c in output.chunks) <= runner.cache.max_num_batched_tokens
        assert len({chunk.slot for chunk in output.chunks}) == len(output.chunks)
        if output.drafter_chunks:
            self._draft()
        [self.batch] = runner.input_batch.pack((output,)).batches
        self._forward(runner.groups)
        if runner.cache.has_states:
            self._advance_states()

    def drafts(self, chunk):
        return tuple(self.drafted.get(chunk.slot, chunk.drafts))

    def sample(self, masks):
        rows, self.tokens = row_views(self.batch.rows[:, : self.batch.num_rows]), []
        for index, position, depth, slot in zip(*rows[:4], strict=True):
            context = self.contexts[index]
            assert len(context) == position
            if depth and self.tokens[-1] != context[-1]:
                self.tokens.append(REJECTED)
            else:
                self.tokens.append(next_token(context))
                self.runner.last_tokens[slot] = self.tokens[-1]

    def read(self):
        self.runner.events.append("read")
        batch = self.batch
        ends = batch.query_starts[1 : batch.num_seqs + 1]
        faults = [UNTRACED_FAULT if POISON in self.contexts[end - 1] else NO_FAULT for end in ends]
        pairs = zip(batch.scored_tokens, batch.scored_targets[: batch.num_scored], strict=False)
        chosen = np.array([score([*self.contexts[index], target]) for index, target in pairs])
        no_top = np.zeros((len(chosen), 0))
        return StepResult(
            faults, self.tokens, None, TokenScores(chosen, np.ones(len(chosen)), no_top, no_top)
        )

    def _draft(self):
        own = SchedulerOutput(self.output.drafter_chunks, ())
        [self.batch] = self.runner.input_batch.pack((own,), with_fields=False).batches
        self._forward(groups := [len(self.runner.groups)])
        counts = {chunk.slot: len(chunk.drafts) for chunk in self.output.chunks}
        for seq, chunk in enumerate(own.chunks):
            context = self.contexts[self.batch.query_starts[seq + 1] - 1]
            for depth in range(counts[chunk.slot]):
                if depth:
                    self._store(groups, seq, context)
                context = [*context, draft_token(context)]
            self.drafted[chunk.slot] = context[chunk.end :]

    def _forward(self, groups):
        """As on a device, all of a step's tokens are stored before any is read."""
        batch, runner, self.contexts = self.batch, self.runner, []
        tokens = batch.tokens[: batch.query_starts[batch.num_seqs]].tolist()
        for seq, position, token in zip(batch.token_seqs, batch.positions, tokens, strict=False):
            if token == UNREAD_TOKEN:
                token = int(runner.last_tokens[batch.slots[seq]])
            elif token < UNREAD_TOKEN:
                token = self.drafted[batch.slots[seq]][UNREAD_TOKEN - 1 - token]
            place = self._places(groups[0], seq, position - 1)[0]
            self.contexts.append([*(runner.slots[place][1] if position else []), token])
            assert len(self.contexts[-1]) == position + 1
            self._store(groups, seq, self.contexts[-1])
        for seq, context in zip(batch.token_seqs, self.contexts, strict=False):
            for group in groups:
                for position in range(len(context))[-(runner.cache.groups[group].window or 0) :]:
                    for layer, place in enumerate(self._places(group, seq, position)):
                        assert runner.slots[place] == ((group, layer), context[: position + 1])

    def _store(self, groups, seq, context):
        for group in groups:
            for layer, place in enumerate(self._places(group, seq, len(context) - 1)):
                self.runner.slots[place] = (group, layer), context

    def _advance_states(self):
        batch, states, users = self.batch, self.runner.states, {}
        sources, targets = (batch.fields[each] for each in self.runner.format.fields)
        for seq in range(batch.num_seqs):
            tokens = range(*batch.query_starts[seq : seq + 2])
            assert states[sources[seq]] == self.contexts[tokens[0]][:-1]
            users.setdefault(sources[seq], set()).add(seq)
        for index, context in enumerate(self.contexts):
            if (page := targets[index]) >= 0:
                # A device may take the sequences in any order.
                assert users.setdefault(page, {batch.token_seqs[index]}) == {
                    batch.token_seqs[index]
                }
                states[page] = context

    def _places(self, group, seq, position):
        cache, ring = self.runner.cache, self.batch.block_tables[group][seq]
        block, offset = divmod(int(position), cache.page_size)
        pool = cache.groups[group].pool
        return [(pool, page, offset) for page in ring[block % len(ring)].tolist()]


class FakeReplicas:
    """One fake device for each replica."""

    def __init__(self, runners):
        self.runners = runners

    def swap(self, swaps):
        for number, runner in enumerate(self.runners):
            runner.swap(swaps[swaps[:, 0] == number])

    def load_adapter(self, slot, parts):
        for runner in self.runners:
            runner.load_adapter(slot, parts)

    def start(self, output):
        return JoinedStep(output, list(map(FakeRunner.start, self.runners, output.parts)))

    def reset(self):
        for runner in self.runners:
            runner.reset()


class JoinedStep:
    def __init__(self, output, steps):
        self.output, self.steps = output, steps

    def sample(self, masks):
        for step in self.steps:
            step.sample({})

    def drafts(self, chunk):
        return self.steps[chunk.seq.replica].drafts(chunk)

    def read(self):
        results = [step.read() for step in self.steps]
        scores = [each.prompt_logprobs for each in results if each.prompt_logprobs is not None]
        return StepResult(
            [fault for each in results for fault in each.faults],
            [token for each in results for token in each.tokens],
            None,
            TokenScores(*map(np.concatenate, zip(*scores, strict=True))) if scores else None,
        )
