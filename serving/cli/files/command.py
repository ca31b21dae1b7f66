"""Runs each line as a request of its own, so that a bad one fails alone."""

import argparse
import asyncio
import collections
import dataclasses
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

import jax_engine
from jax_engine import EngineOptions, InvalidInputError, SamplingParams
from jax_engine.serving.cli import flags
from jax_engine.serving.cli.files.model_digest import model_digest
from jax_engine.serving.cli.files.prompts import Line, parse, read_lines
from jax_engine.serving.cli.files.results import ResultFile, open_results
from jax_engine.serving.core.logprobs import for_json

BAD_LINES, FAILED_LINES = 2, 1
# The options that a resumed run must keep. The others may change, as after running out of memory.
_AFFECT_RESULTS = (
    *("revision", "tokenizer", "tokenizer_revision", "lora", "hf_overrides", "seed", "dtype"),
    *("quantization", "kv_cache_dtype", "generation_config", "override_generation_config"),
    *("logprobs_mode", "skip_tokenizer_init"),
)


def run(arguments: argparse.Namespace, sampling: dict[str, Any]) -> int:
    engine_options = flags.engine_options(arguments)
    options = EngineOptions.from_keywords(**engine_options)
    if options.peers().process_id > 0:
        jax_engine.LLM(arguments.model, **engine_options).close()  # Follows rank 0.
        return 0
    lines = dict(_with_keys(read_lines(arguments.input)))
    folder = Path(arguments.model).expanduser()
    model = str(folder.resolve()) if folder.is_dir() else arguments.model
    fixed = [getattr(options, name) for name in _AFFECT_RESULTS]
    settings = _digest(model, fixed, options.load_format == "dummy", sampling, arguments.chat)

    with open_results(arguments.output, settings) as results:
        if done := lines.keys() & results.done:
            _log(f"{arguments.output} already has {len(done)} of the {len(lines)} results")
        if stale := results.done - done:
            _log(f"it also has {len(stale)} for lines that have since changed; they are kept")
        if not (open_lines := {key: line for key, line in lines.items() if key not in done}):
            return 0
        llm = jax_engine.AsyncLLM(arguments.model, **engine_options)
        try:
            if arguments.output not in (None, "-"):
                results.set_model(model_digest(arguments.model, options))
            params = dataclasses.replace(llm.get_default_sampling_params(), **sampling)
            with tqdm(total=len(lines), initial=len(done), unit="prompt", disable=None) as bar:
                runner = _BatchRunner(arguments, options.seed, llm, params, results, bar)
                asyncio.run(runner.run(iter(open_lines.items())))
        finally:
            llm.close()
    if runner.failures:
        _log(f"{len(runner.failures)} of {len(lines)} lines have no result")
    return max(runner.failures, default=0)


@dataclasses.dataclass
class _BatchRunner:
    """Runs the lines concurrently, and writes each result as it finishes."""

    arguments: argparse.Namespace
    seed: int | None
    llm: "jax_engine.AsyncLLM"
    params: SamplingParams
    results: ResultFile
    bar: "tqdm[Any]"
    failures: list[int] = dataclasses.field(default_factory=list)  # Their exit statuses.
    unused_keys: set[str] = dataclasses.field(default_factory=set)

    async def run(self, lines: Iterator[tuple[str, Line]]) -> None:
        async def work() -> None:
            for key, line in lines:
                try:
                    await self._answer(key, line)
                except InvalidInputError as error:
                    self._fail(line, str(error).removeprefix("prompt 0: "), BAD_LINES)
                self.bar.update()

        # Twice what runs at once, so that the batch is always full.
        await asyncio.gather(*(work() for _ in range(2 * self.llm.info.max_running_seqs)))

    async def _answer(self, key: str, line: Line) -> None:
        request = parse(line, as_chat=self.arguments.chat)
        for name in request.unused_keys:
            if name not in self.unused_keys:
                self.unused_keys.add(name)
                _log(f"the key {name!r} is no sampling parameter, and is only copied")
        # A seed derived from the line gives the same result after an interruption.
        seed = None if self.seed is None else int(_digest(self.seed, key), 16)
        params, prompt = request.params(self.params, seed), request.prompt
        if request.chat_options:
            prompt = await self.llm.render_chat(prompt, **request.chat_options)
        with await self.llm.submit(
            prompt,
            params,
            add_special_tokens=not request.chat_options,
            cache_salt=request.cache_salt,
        ) as stream:
            [result] = await stream.finish()
        if cause := next((each.error for each in result.outputs if each.error), None):
            self._fail(line, cause, FAILED_LINES)
            return
        whole = dataclasses.asdict(result, dict_factory=_for_json)
        own = {name: each for name, each in whole.items() if name in ("outputs", "prompt_logprobs")}
        self.results.write(line.number, key, {"input": request.given, **own})

    def _fail(self, line: Line, cause: str, status: int) -> None:
        self.failures.append(status)
        _log(f"error: {self.arguments.input}, line {line.number}: {cause}")


def _with_keys(lines: list[Line]) -> Iterator[tuple[str, Line]]:
    """A key survives edits to other lines, and tells a line's repeats apart."""
    seen = collections.Counter[str]()
    for line in lines:
        seen[line.text] += 1
        yield _digest(line.text, seen[line.text]), line


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _for_json(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    given = {key: value for key, value in fields if value is not None}
    return given | {"logprob": for_json(given["logprob"])} if "logprob" in given else given


def _log(message: str) -> None:
    tqdm.write(f"jax-engine: {message}", sys.stderr)
