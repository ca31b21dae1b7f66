"""A device in plain Python. It reads the real packed batch, and keeps tokens in its pages.

The next token is a function of the context as read back through the page table, so a page that is
shared, freed or reused at the wrong time changes the output.
"""

import copy
import zlib

import numpy as np

from jax_engine.programs.batch import UNREAD_TOKEN, BatchFormat, row_views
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
    def __init__(self, limits):
        self.limits = limits
        self.events = []
        self.reset()

    def reset(self):
        # Like keys and values, an entry depends on the whole context up to it.
        self.pool = np.full((self.limits.num_pages, self.limits.page_size, 2), NEVER_WRITTEN)
        self.last_tokens = np.full(self.limits.max_seqs, NEVER_WRITTEN)

    def start(self, plan):
        self.events.append("start")
        return FakeStep(self, plan)


class FakeStep:
    def __init__(self, runner, plan):
        self.plan, self.runner = plan, runner
        limits = runner.limits
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= limits.max_tokens
        assert len({chunk.slot for chunk in plan.chunks}) == len(plan.chunks)
        self.format, self.is_follower = BatchFormat(limits), False
        self.words = self.format.pack(plan)
        self.batch = batch = self.format.unpack(self.words)
        self.contexts = [
            self._run_token(index) for index in range(batch.query_starts[batch.num_seqs])
        ]

    def sample(self, masks):
        rows = row_views(self.batch.rows[:, : self.batch.num_rows])
        self.tokens = [next_token(self.contexts[index]) for index in rows.tokens]
        self.runner.last_tokens[rows.slots] = self.tokens

    def follow(self, plan):
        self.runner.events.append("follow")
        step = copy.copy(self)
        step.plan, step.is_follower = plan, True
        step.batch = self.format.unpack(self.format.pack_drafts(self.words, plan))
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

    def _run_token(self, index):
        batch, runner = self.batch, self.runner
        seq, position, token = batch.token_seqs[index], batch.positions[index], batch.tokens[index]
        if token == UNREAD_TOKEN:
            token = runner.last_tokens[batch.slots[seq]]
        pages, slots = np.divmod(np.arange(position + 1), runner.limits.page_size)
        pages = batch.page_table[seq, pages]
        context = [*runner.pool[pages[:-1], slots[:-1], 0].tolist(), token]
        runner.pool[pages[-1], slots[-1]] = token, digest(context)
        stored = runner.pool[pages, slots, 1].tolist()
        assert stored == [digest(context[: end + 1]) for end in range(position + 1)]
        return context
