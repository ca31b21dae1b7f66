"""`jax-engine generate --input`."""

import fcntl
import json
import re

import pytest

from jax_engine import AsyncLLM, EngineOptions, SamplingParams, convert
from jax_engine.serving.cli import main
from jax_engine.serving.cli.files.model_digest import model_digest
from jax_engine.serving.cli.files.prompts import Line, parse, read_lines
from jax_engine.serving.cli.files.results import ResultFile
from tests.support.helpers import first_output, greedy, refused
from tests.support.tiny_models import edit_tensors, write_model

FLAGS = ["--max-tokens=6", "--ignore-eos", "--max-num-seqs=4", "--max-num-batched-tokens=32"]
PROMPTS = [" The dog ", "naïve\u2028café\x0c🙂", '{"a": 1}']


@pytest.fixture
def run(tiny_model, tmp_path, capsys):
    def run(content, *words):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
        return main(["generate", str(tiny_model), *files, *FLAGS, *words]), capsys.readouterr().err

    return run


def results_in(folder):
    records = map(json.loads, (folder / "out.jsonl").read_bytes().splitlines())
    return sorted(records, key=lambda record: record["line"])


def jsonl(*values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL", "text", "objects"])
def test_files_as_users_save_them(tmp_path, encoding, ending, name):
    lines = PROMPTS
    if name in ("a.JSONL", "objects"):
        lines = [json.dumps({"prompt": each}, ensure_ascii=False) for each in PROMPTS]
    (tmp_path / name).write_bytes(ending.join(["", *lines[:2], " \t", lines[2]]).encode(encoding))
    found = read_lines(str(tmp_path / name))
    assert [line.number for line in found] == [2, 3, 5]
    assert [parse(line, as_chat=False).prompt["prompt"] for line in found] == PROMPTS


def test_a_file_that_has_no_lines_of_prompts(tmp_path):
    for content, cause in [(b"\n \n", "has no prompts"), (b'[\n"a",\n"b"\n]', "one JSON value")]:
        (tmp_path / "a.json").write_bytes(content)
        with refused(cause):
            read_lines(str(tmp_path / "a.json"))
    with refused("cannot read .*absent: No such file"):
        read_lines(str(tmp_path / "absent"))


def test_each_kind_of_line_and_each_bad_one(llm, run, tmp_path):
    hello = [{"role": "user", "content": "Hello"}]
    good = [
        "The dog",
        {"prompt": "The dog", "max_tokens": 2, "id": "\ud800", "seed": None},
        {"prompt_token_ids": llm.get_tokenizer().encode("The dog")},
        {"messages": hello},
        {
            "prompt": "a",
            "structured_outputs": {"choice": ["yes"]},
            "ignore_eos": False,
            "logprobs": 20,
        },
    ]
    bad = {
        b'{"prompt": "a",}\n': "not JSON",
        b'"caf\xe9"\n': "save the file as UTF-8",
        b"[" * 100_000 + b"\n": "too deep",
        jsonl(7): "a JSON object or a string",
        jsonl({"text": "a"}): "exactly one of the keys",
        jsonl({"prompt": 7}): "the prompt must be a string",
        jsonl({"messages": ["a"]}): "a list of objects",
        jsonl({"prompt": "a", "top_p": 3}): "top_p must be",
        jsonl({"prompt": "a", "structured_outputs": {"xml": 1}}): "no field 'xml'",
        jsonl("z" * 300): "max_model_len is 256",
    }
    status, errors = run(b"".join(bad) + jsonl(*good), "--temperature=0")
    assert status == 2
    for number, cause in enumerate(bad.values(), 1):
        [line] = [each for each in errors.splitlines() if f"in.jsonl, line {number}: " in each]
        assert cause in line
    assert "the key 'id' is no sampling parameter" in errors
    results = results_in(tmp_path)
    assert [(each["line"], each["input"]) for each in results] == list(enumerate(good, 11))
    dog, short = (first_output(llm, "The dog", greedy(count)).text for count in (6, 2))
    reply = llm.chat(hello, greedy(6), use_tqdm=False)[0].outputs[0].text
    assert [each["outputs"][0]["text"] for each in results] == [dog, short, dog, reply, "yes"]
    assert (
        min(each["logprob"] for each in results[4]["outputs"][0]["logprobs"][0].values()) == -9999
    )


def test_an_interrupted_run_resumes_to_the_same_results(run, tmp_path, monkeypatch):
    content, output = jsonl(*["The dog"] * 20), tmp_path / "out.jsonl"
    assert run(content) == (0, "")
    whole = results_in(tmp_path)
    assert len({each["outputs"][0]["text"] for each in whole}) == 20  # Repeats are fresh samples.
    output.unlink()

    def write_five(*arguments):
        if output.read_bytes().count(b"\n") == 5:
            raise KeyboardInterrupt
        write(*arguments)

    write = ResultFile.write
    with monkeypatch.context() as patch:
        patch.setattr(ResultFile, "write", write_five)
        assert run(content)[0] == 130
    output.write_bytes(output.read_bytes() + b'{"line": 9, "input": "\xf0\x9f')
    status, errors = run(content, "--max-num-seqs=3")
    assert (status, results_in(tmp_path)) == (0, whole)
    assert "already has 5 of the 20" in errors

    output.write_bytes(output.read_bytes().rstrip())
    assert run(jsonl("new") + content)[0] == 0
    assert [each["input"] for each in results_in(tmp_path)].count("new") == 1
    assert len(results_in(tmp_path)) == 21
    monkeypatch.setattr(AsyncLLM, "__init__", None)  # Nothing is left to load the model for.
    assert run(content)[0] == 0


def test_a_line_as_a_table_with_gaps_saves_it():
    def parsed(**fields):
        task = parse(Line(1, json.dumps(fields), True), as_chat=False)
        return task.prompt, task.params(SamplingParams(), None)

    counts = {"n": 2, "max_tokens": 4, "min_tokens": 1, "top_k": 5, "seed": 0, "logprobs": 0}
    floats = {key: float(value) for key, value in counts.items()}
    prompt, params = parsed(prompt_token_ids=[3.0], stop_token_ids=[7.0], **floats)
    assert repr(prompt) == "{'prompt_token_ids': [3]}"
    assert params == SamplingParams(stop_token_ids=[7], **counts)
    structure = {"regex": "a", "json": None, "disable_any_whitespace": None}
    _, params = parsed(prompt="a", logit_bias={"5": None, "6": 1}, structured_outputs=structure)
    assert (params.logit_bias, params.structured_outputs.regex) == ({6: 1}, "a")
    for fields in ({"max_tokens": 4.5}, {"seed": 1e20}):
        with refused("must be an integer"):
            parsed(prompt="a", **fields)


def test_a_lines_tools_and_salt_reach_the_engine(llm, run, tmp_path, monkeypatch):
    async def record(self, prompt, params, **options):
        salts.append(options["cache_salt"])
        return await submit(self, prompt, params, **options)

    salts, submit, hello = [], AsyncLLM.submit, [{"role": "user", "content": "Hello"}]
    monkeypatch.setattr(AsyncLLM, "submit", record)
    chat = {
        "tools": [{"type": "function", "function": {"name": "fetch"}}],
        "chat_template_kwargs": {"preamble": "Be brief."},
    }
    lines = [
        {"messages": hello, "cache_salt": "a", "prompt_logprobs": 0, **chat},
        {"prompt": "a", "cache_salt": "b"},
    ]
    status, errors = run(jsonl(*lines, {"prompt": "a", "cache_salt": 7}))
    assert (status, set(salts)) == (2, {"a", "b", 7})
    assert re.search("line 3: cache_salt must be a string", errors)
    assert "only copied" not in errors
    [expected] = llm.chat(hello, greedy(1), use_tqdm=False, **chat)
    ids = [int(*each) for each in results_in(tmp_path)[0]["prompt_logprobs"][1:]]
    assert ids == expected.prompt_token_ids[1:]


def nudge(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"][50, 7] += 1


def test_a_run_does_not_resume_on_other_weights(tmp_path, capsys):
    def run(*prompts):
        (folder / "in.jsonl").write_bytes(jsonl(*prompts))
        files = ["--input", str(folder / "in.jsonl"), "--output", str(output)]
        return main(["generate", str(folder), *files, *FLAGS])

    output = (folder := write_model(tmp_path)) / "out.jsonl"
    assert run("a") == 0
    earlier = output.read_bytes()
    edit_tensors(folder, nudge)
    assert (run("a", "b"), output.read_bytes()) == (2, earlier)
    assert "has results of another model" in capsys.readouterr().err
    write_model(folder)  # The same content, written later.
    assert (run("a", "b"), len(results_in(folder))) == (0, 2)


def test_a_models_digest_follows_each_file_that_is_read(tmp_path):
    base, other = write_model(tmp_path / "base"), write_model(tmp_path / "other")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (adapter / "adapter_model.safetensors").write_text("")
    (other / "generation_config.json").write_text("{}")
    snapshot = write_model(tmp_path / "cache/models--tiny--llama/snapshots" / ("a" * 40))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    orbax = convert(base, tmp_path / "orbax")
    for model, options, path, matters in [
        (base, {}, base / "optimizer.pt", False),
        (base, {}, base / "trainer_state.json", False),
        (base, {}, base / "config.json", True),
        (base, {}, base / "chat_template.jinja", True),
        (base, {"tokenizer": other}, other / "tokenizer.json", True),
        (base, {"generation_config": other}, other / "generation_config.json", True),
        (base, {"lora": adapter}, adapter / "adapter_model.safetensors", True),
        (adapter, {}, base / "model.safetensors", True),
        (orbax, {}, next(orbax.glob("weights/state/ocdbt*/d/*")), True),
        ("tiny/llama", {"download_dir": tmp_path / "cache"}, snapshot / "model.safetensors", True),
    ]:
        arguments = str(model), EngineOptions.from_keywords(**options)
        before = model_digest(*arguments)
        path.write_text("changed")
        assert (model_digest(*arguments) != before) == matters, path


def test_an_output_that_is_not_this_runs_is_left_alone(run, tmp_path):
    output, other = tmp_path / "out.jsonl", jsonl({"line": 1, "key": "a", "settings": "b"})
    for content, cause in [(b"my notes", "line 1 of .* is not a result"), (other, "other flags")]:
        output.write_bytes(content)
        status, errors = run(jsonl("a"))
        assert (status, output.read_bytes()) == (2, content)
        assert re.search(cause, errors)
    with output.open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process is writing" in run(jsonl("a"))[1]


def test_without_an_output_results_are_printed(llm, tiny_model, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Hello\n")
    words = ["generate", str(tiny_model), *FLAGS, "--temperature=0", "--chat"]
    assert main([*words, "--input", str(tmp_path / "a.txt")]) == 0
    [expected] = llm.chat([{"role": "user", "content": "Hello"}], greedy(6), use_tqdm=False)
    assert json.loads(capsys.readouterr().out)["outputs"][0]["text"] == expected.outputs[0].text
    for more in ([], ["a", "--input", "b"], ["a", "--output", "b"]):
        assert main([*words, *more]) == 2
