"""Pooling models against transformers and sentence-transformers. `pytest -s` prints the errors."""

import json

import numpy as np
import pytest

import jax_engine
from jax_engine import LLM, ModelError, PoolingParams
from jax_engine.models_flax.registry import read_spec
from tests.support.helpers import random_prompts, refused, small_llm
from tests.support.pooling import (
    ENCODER,
    assert_close,
    data_of,
    decoder_config,
    edit_json,
    run,
    softmax,
    unit,
    write_network,
)
from tests.support.tiny_models import CHAT_TEMPLATE, edit_tensors

pytestmark = pytest.mark.oracle

PROMPTS = random_prompts(40, 1, 17, 64, 5)
RAW = PoolingParams(use_activation=False)
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums. " * 25,
    "",
    "  naïve café 日本語 🙂\n",
    "no",
]
SCORE_TEMPLATE = "Q: {{ messages[0].content }} D: {{ messages[1].content }} The answer:"


def encoder_llm(folder, **options):
    return small_llm(folder, max_num_batched_tokens=80, **options)


@pytest.mark.hub
def test_minilm_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, "The lighthouse stood on a rock. " * 60]
    expected = SentenceTransformer(name, device="cpu").encode([*texts, QUERY])
    with LLM(name) as llm:
        assert (llm.max_model_len, llm.info.dtype) == (256, "float32")
        with refused("prompt 5: the prompt has 422 tokens.*truncate_prompt_tokens=-1"):
            llm.embed(texts)
        results = llm.embed(texts, truncate_prompt_tokens=-1)
        scores = llm.score(QUERY, TEXTS)
    error = abs([result.outputs.embedding for result in results] - expected[:-1]).max()
    print(f"\nall-MiniLM-L6-v2: largest error {error:.1e}")
    assert error < 1e-4
    np.testing.assert_allclose(
        [s.outputs.score for s in scores], expected[:5] @ expected[-1], atol=1e-4
    )


@pytest.mark.hub
def test_the_ms_marco_cross_encoder_matches():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    documents = [*TEXTS, "Berlin has many inhabitants. " * 120]
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, each) for each in documents])
    with LLM(name) as llm:
        results = llm.score(QUERY, documents, truncate_prompt_tokens=-1)
        paired = llm.score(
            [QUERY, "no"], documents[:2], pooling_params=PoolingParams(use_activation=True)
        )
    error = abs([result.outputs.score for result in results] - expected).max()
    print(f"\nms-marco-MiniLM-L6-v2: largest error {error:.1e}")
    assert error < 1e-3
    assert paired[0].outputs.score == pytest.approx(1 / (1 + np.exp(-expected[0])), abs=1e-5)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bert", {"attention_backend": "xla"}),
        ("roberta", {"tensor_parallel_size": 2}),
        ("xlm-roberta", {"attention_backend": "tpu_interpret"}),
        ("distilbert", {"tensor_parallel_size": 2}),
        ("mpnet", {}),
        ("mpnet", {"tensor_parallel_size": 4, "attention_backend": "xla"}),
    ],
    ids=str,
)
def test_an_encoders_classifier(tmp_path, model_type, options):
    config = {**ENCODER, "model_type": model_type, "num_labels": 3, "num_hidden_layers": 2}
    config |= {"hidden_dim": 76} if model_type == "distilbert" else {}
    network = write_network(tmp_path, config, "AutoModelForSequenceClassification")
    prompts = [*PROMPTS[:3], {"prompt_token_ids": [0, 9, 2, 2, 7, 1]}]  # 2 is the padding id.
    with encoder_llm(tmp_path, **options) as llm:
        assert llm.max_model_len == {"bert": 70, "distilbert": 70, "mpnet": 68}.get(model_type, 67)
        assert_close(llm.classify(prompts), [softmax(run(network, p, "logits")) for p in prompts])


@pytest.mark.parametrize(
    ("kind", "changes", "devices"),
    [
        ("SequenceClassification", {"classifier_pooling": "mean", "local_rope_theta": 50.0}, 1),
        ("TokenClassification", {f"{x}_bias": True for x in ("norm", "mlp", "attention")}, 2),
        ("MaskedLM", {"global_attn_every_n_layers": 2}, 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_modernbert(tmp_path, kind, changes, devices):
    config = {**ENCODER, "model_type": "modernbert", "local_attention": 10, **changes}
    network = write_network(tmp_path, config | {"num_hidden_layers": 4}, f"AutoModelFor{kind}")
    saved = json.loads((tmp_path / "config.json").read_text())
    assert read_spec(saved).layers == read_spec(config | {"num_hidden_layers": 4}).layers
    with encoder_llm(tmp_path, tensor_parallel_size=devices) as llm:
        results = llm.encode(PROMPTS, RAW)
    if kind == "MaskedLM":
        assert_close(results, [run(network.model, p, "last_hidden_state")[0] for p in PROMPTS])
    else:
        assert_close(results, [run(network, prompt, "logits") for prompt in PROMPTS])


@pytest.mark.parametrize("devices", [1, 2])
def test_embeddinggemma_with_its_named_prompts(tmp_path, devices):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    config = decoder_config("gemma 3", use_bidirectional_attention=True, sliding_window=12)
    write_network(tmp_path / "base", config, "AutoModel")
    edit_json(tmp_path / "base/tokenizer_config.json", pad_token="<tool>", chat_template=None)
    stages = [modules.Transformer(str(tmp_path / "base"), max_seq_length=70), modules.Pooling(48)]
    stages += [modules.Dense(48, 30, bias=False), modules.Normalize()]
    prompts = {"query": "task: search | query: ", "document": "text: ", "bare": ""}
    model = SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="document")
    model.save(str(tmp_path), create_model_card=False)
    with encoder_llm(tmp_path, tensor_parallel_size=devices) as llm:
        for name in (None, "query", "bare"):
            results = llm.embed(TEXTS, prompt_name=name, truncate_prompt_tokens=-1)
            assert_close(results, model.encode(TEXTS, prompt_name=name))
        with refused("prompt_name must be one of .*'query'.*, not 'Query'"):
            llm.embed("no", pooling_params=PoolingParams(prompt_name="Query"))
        with refused("prompt_name applies to texts"):
            llm.embed(PROMPTS, prompt_name="query")


@pytest.mark.hub
def test_real_mpnet_and_distilbert_match():
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModelForSequenceClassification

    name, limits = "sentence-transformers/all-mpnet-base-v2", {"max_num_seqs": 8}
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    with LLM(name, **limits) as llm:
        errors = [abs(data_of(llm.embed(TEXTS)) - expected).max()]
        with refused("prompt_name needs an embedding model that has named prompts"):
            llm.embed("no", prompt_name="query")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    network = AutoModelForSequenceClassification.from_pretrained(name).eval()
    with LLM(name, **limits) as llm:
        results = llm.classify(TEXTS, pooling_params=RAW)
    errors.append(max(abs(r.outputs.data - run(network, vars(r), "logits")).max() for r in results))
    print(f"\nall-mpnet-base-v2, DistilBERT SST-2: largest errors {errors[0]:.1e}, {errors[1]:.1e}")
    assert max(errors) < 1e-4


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_a_masked_language_model_embeds(tmp_path, model_type):
    def as_tensorflow_named_them(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)

    network = write_network(tmp_path, {**ENCODER, "model_type": model_type}, "AutoModelForMaskedLM")
    hidden = [run(network.base_model, prompt, "last_hidden_state") for prompt in PROMPTS]
    with encoder_llm(edit_tensors(tmp_path, as_tensorflow_named_them)) as llm:
        assert_close(llm.embed(PROMPTS), [unit(each[0]) for each in hidden])
        assert_close(llm.encode(PROMPTS, RAW, pooling_task="token_embed"), hidden)


def test_a_token_classifier(tmp_path):
    config = {**ENCODER, "model_type": "bert", "num_labels": 5}
    network = write_network(tmp_path, config, "AutoModelForTokenClassification")
    with encoder_llm(tmp_path) as llm:
        assert llm.supported_tasks == ("token_classify",)
        assert_close(llm.encode(PROMPTS), [softmax(run(network, p, "logits")) for p in PROMPTS])


def write_sentence_model(folder, mode, *, pickled=False, template=None, **settings):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    write_network(folder / "base", {**ENCODER, "model_type": "bert"}, "AutoModel")
    edit_json(folder / "base/tokenizer_config.json", pad_token="<tool>", chat_template=template)
    stages = [
        modules.Transformer(str(folder / "base"), max_seq_length=20),
        modules.Pooling(48, mode),
        modules.Dense(48, 30),
        modules.Dense(30, 12, bias=False, activation_function=torch.nn.Identity()),
    ]
    model = SentenceTransformer(modules=stages + [modules.Normalize()] * pickled, **settings)
    model.save(str(folder / "model"), safe_serialization=not pickled, create_model_card=False)
    return model, folder / "model"


@pytest.mark.parametrize(
    "mode", ["cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens", "weightedmean"]
)
def test_the_modules_of_sentence_transformers(tmp_path, mode):
    settings = (
        {"prompts": {"query": "the dog: "}, "default_prompt_name": "query"}
        if mode == "mean"
        else {}
    )
    model, folder = write_sentence_model(tmp_path, mode, pickled=mode == "max", **settings)
    if mode == "cls":
        folder = jax_engine.convert(folder, tmp_path / "converted")
    with encoder_llm(folder) as llm:
        assert llm.max_model_len == 20
        assert_close(llm.embed(TEXTS, truncate_prompt_tokens=-1), model.encode(TEXTS))


def test_modules_that_cannot_be_honoured(tmp_path):
    _, folder = write_sentence_model(tmp_path, ("cls", "mean"), template=CHAT_TEMPLATE)
    with refused(r"has pooling by \['CLS', 'MEAN'\]; a chat template for its texts", ModelError):
        LLM(folder)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([*modules, {"type": "x.LayerNorm", "path": "../x"}])
    )
    with refused("outside the model's folder", ModelError):
        LLM(folder)


@pytest.mark.parametrize(
    ("case", "changes", "activate"),
    [
        ("llama yarn", {"num_labels": 1}, lambda x: 1 / (1 + np.exp(-x))),
        ("qwen3 moe", {"num_labels": 3}, softmax),
        ("gemma 2", {"num_labels": 2, "problem_type": "regression"}, lambda x: x),
        (
            "gpt-2",
            {"num_labels": 2, "problem_type": "multi_label_classification"},
            lambda x: 1 / (1 + np.exp(-x)),
        ),
    ],
    ids=["reward", "classes", "regression", "labels"],
)
def test_a_decoders_classifier(tmp_path, case, changes, activate):
    network = write_network(
        tmp_path, decoder_config(case, **changes), "AutoModelForSequenceClassification"
    )
    logits = [run(network, prompt, "logits") for prompt in PROMPTS]
    with small_llm(tmp_path) as llm:
        assert_close(llm.reward(PROMPTS), logits)
        assert_close(llm.classify(PROMPTS), map(activate, logits))


@pytest.mark.parametrize("architecture", ["Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"])
def test_qwens_reward_models(tmp_path, architecture):
    is_process, rng, tag = "Process" in architecture, np.random.default_rng(0), 401
    shapes = {
        "0.weight": (48, 48),
        "0.bias": 48,
        "2.weight": (1 + is_process, 48),
        "2.bias": 1 + is_process,
    }
    head = {
        f"score.{name}": rng.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()
    }
    network = write_network(tmp_path, decoder_config("qwen2"), "AutoModelForCausalLM")
    edit_tensors(tmp_path, lambda tensors: tensors.update(head))
    edit_json(tmp_path / "config.json", architectures=[architecture], auto_map={"AutoModel": "x.Y"})

    def rewards(prompt):
        inner = run(network.model, prompt, "last_hidden_state") @ head["score.0.weight"].T
        logits = np.maximum(inner + head["score.0.bias"], 0) @ head["score.2.weight"].T
        logits += head["score.2.bias"]
        return softmax(logits[np.equal(prompt["prompt_token_ids"], tag)]) if is_process else logits

    # Steps of 8 tokens put tags first and last in a chunk. One prompt has none.
    prompts = random_prompts(30, 12, 9)
    for prompt, positions in zip(prompts, [(0, 7, 8, 15, 29), (), (8,)], strict=True):
        for position in positions:
            prompt["prompt_token_ids"][position] = tag
    settings = {"step_tag_id": tag} if is_process else None
    with small_llm(tmp_path, max_num_batched_tokens=8, pooler_config=settings) as llm:
        assert_close(llm.reward(prompts), map(rewards, prompts))
        with refused(r"cannot do 'embed': use encode\(pooling_task='token_classify'\)"):
            llm.embed(prompts)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_reranker_that_is_scored_on_two_tokens(tmp_path, is_tied):
    network = write_network(
        tmp_path, decoder_config("qwen3", tie_word_embeddings=is_tied), "AutoModelForCausalLM"
    )
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
    }
    with small_llm(tmp_path, hf_overrides=overrides | {"is_original_qwen3_reranker": True}) as llm:
        tokenizer = llm.get_tokenizer()
        results = llm.score(
            "The dog", TEXTS[:3], chat_template=SCORE_TEMPLATE, truncate_prompt_tokens=60
        )
        results += llm.score("The dog ", "sleeps")
    texts = [tokenizer.decode(result.prompt_token_ids) for result in results]
    assert texts[2:] == ["Q: The dog D:  The answer:", "<s>The dog sleeps"]
    assert texts[1].startswith("Q: The dog D: Berlin is well")
    assert texts[1].endswith(" The answer:")
    assert 55 < len(results[1].prompt_token_ids) <= 60
    labels = tokenizer.convert_tokens_to_ids(["n", "y"])
    logits = (run(network, vars(result), "logits")[-1, labels] for result in results)
    assert_close(results, [softmax(each)[1:] for each in logits])
    with refused("'perhaps' in 'classifier_from_token' is not a token", ModelError):
        LLM(tmp_path, hf_overrides={"classifier_from_token": ["n", "perhaps"]})


def test_a_last_token_embedder(tmp_path):
    network = write_network(tmp_path, decoder_config("mistral"), "AutoModel")
    hidden = [run(network, prompt, "last_hidden_state")[-1] for prompt in PROMPTS]
    with small_llm(tmp_path) as llm:
        assert_close(llm.embed(PROMPTS), map(unit, hidden))
        shorter = llm.embed(PROMPTS, pooling_params=PoolingParams(dimensions=7))
    assert_close(shorter, [unit(each[:7]) for each in hidden])
