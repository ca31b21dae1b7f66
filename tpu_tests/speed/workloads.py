"""The steps that the hardware report times, on the engine and on the PyTorch baseline."""

from typing import NamedTuple


class Workload(NamedTuple):
    requests: int
    context: int  # Tokens of each prompt.
    is_prompt: bool = False  # Whether the prompt's step is timed, or a decode after it.
    top_p: float | None = None  # None is greedy.
    quantization: str | None = None

    @property
    def tokens(self):
        return self.requests * (self.context if self.is_prompt else 1)


WORKLOADS = {
    "One request": Workload(1, 128),
    "One request, 4-bit": Workload(1, 128, quantization="int4"),
    "One request at 16k context": Workload(1, 16_384),
    "64 requests at 1k context": Workload(64, 1024),
    "A 2,048-token prompt": Workload(1, 2048, is_prompt=True),
    "256 requests, greedy": Workload(256, 32),
    "256 requests, top-p": Workload(256, 32, top_p=0.9),
}
RUNS = 3
