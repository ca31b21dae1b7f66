"""A device in plain Python. It reads the real packed batch, and keeps contexts in its pages.

Each token reads, through the page tables, every position that it attends to, and checks that it
belongs to its own context. So a page that is shared, freed or reused at the wrong time is noticed.
A recurrent state is its whole context too.
"""

import collections
import copy
import zlib

import numpy as np

from jax_engine.models_flax.layers.delta_net import StateSource, StateTarget
from jax_engine.programs.batch import UNREAD_TOKEN, BatchFormat
from jax_engine.sampling.metadata import row_views
from jax_engine.scheduler.runner_interface import NO_FAULT, UNTRACED_FAULT, StepResult, TokenScores

VOCAB_SIZE = 6
EOS = 0
POISON = VOCAB_SIZE  # A context that holds it gives NaN.
NEVER_WRITTEN = 99


def digest(context):
    return zlib.crc32(bytes(context))


def next_token(context):
    return digest(context) % VOCAB_SIZE


def score(context):
    """Stands for the log-probability of the context's last token."""
    return -float(digest(context) % 1000)


class FakeRunner:
    def __init__(self, max_num_seqs, cache):
        fields = (StateSource(), StateTarget()) if cache.has_states else ()
        self.format, self.cache = BatchFormat(max_num_seqs, cache, fields), cache
        self.events = []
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
                self.on_host[pool, host_page] = [memory[place] for place in places]
            else:
                memory.update(zip(places, self.on_host[pool, host_page], strict=True))

    def start(self, output):
        self.events.append("start")
        return FakeStep(self, output)


class FakeStep:
    def __init__(self, runner, output):
        self.output, self.runner, self.is_follower = output, runner, False
        assert sum(len(c.positions) for c in output.chunks) <= runner.cache.max_num_batched_tokens
        assert len({chunk.slot for chunk in output.chunks}) == len(output.chunks)
        self.words, _ = runner.format.pack(output)
        self.batch = batch = runner.format.unpack(self.words)
        # As on a device, all of a step's tokens are stored before any is read.
        tokens = range(batch.query_starts[batch.num_seqs])
        self.contexts = [self._store(index) for index in tokens]
        for index in tokens:
            self._attend(index)
        if runner.cache.has_states:
            self._advance_states()

    def sample(self, masks):
        rows = row_views(self.batch.rows[:, : self.batch.num_rows])
        self.tokens = [next_token(self.contexts[index]) for index in rows.tokens]
        self.runner.last_tokens[rows.slots] = self.tokens

    def follow(self, output):
        self.runner.events.append("follow")
        step, batch_format = copy.copy(self), self.runner.format
        step.output, step.is_follower = output, True
        step.batch = batch_format.unpack(batch_format.pack_drafts(self.words, output))
        return step

    def read(self):
        self.runner.events.append("read")
        batch = self.batch
        if self.is_follower:
            return StepResult([NO_FAULT] * len(self.tokens), self.tokens, None, None)
        ends = batch.query_starts[1 : batch.num_seqs + 1]
        faults = [UNTRACED_FAULT if POISON in self.contexts[end - 1] else NO_FAULT for end in ends]
        pairs = zip(batch.scored_tokens, batch.scored_targets[: batch.num_scored], strict=False)
        chosen = np.array([score([*self.contexts[index], target]) for index, target in pairs])
        no_top = np.zeros((len(chosen), 0))
        return StepResult(
            faults, self.tokens, None, TokenScores(chosen, np.ones(len(chosen)), no_top, no_top)
        )

    def _store(self, index):
        batch, runner = self.batch, self.runner
        seq, position, token = batch.token_seqs[index], batch.positions[index], batch.tokens[index]
        if token == UNREAD_TOKEN:
            token = runner.last_tokens[batch.slots[seq]]
        earlier = runner.slots[self._places(0, seq, position - 1)[0]][1] if position else []
        context = [*earlier, int(token)]
        for group in range(len(runner.cache.groups)):
            for layer, place in enumerate(self._places(group, seq, position)):
                runner.slots[place] = (group, layer), context
        return context

    def _attend(self, index):
        seq, context = self.batch.token_seqs[index], self.contexts[index]
        assert len(context) == self.batch.positions[index] + 1
        for group, spec in enumerate(self.runner.cache.groups):
            for position in range(len(context))[-(spec.window or 0) :]:
                for layer, place in enumerate(self._places(group, seq, position)):
                    assert self.runner.slots[place] == ((group, layer), context[: position + 1])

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

    def follow(self, output):
        return JoinedStep(output, list(map(FakeStep.follow, self.steps, output.parts)))

    def read(self):
        results = [step.read() for step in self.steps]
        scores = [each.prompt_logprobs for each in results if each.prompt_logprobs is not None]
        return StepResult(
            [fault for each in results for fault in each.faults],
            [token for each in results for token in each.tokens],
            None,
            TokenScores(*map(np.concatenate, zip(*scores, strict=True))) if scores else None,
        )
