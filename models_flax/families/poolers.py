"""What a model gives in place of next tokens: embeddings, class scores or rewards."""

from dataclasses import replace

from jax_engine.console import notice
from jax_engine.errors import ModelError
from jax_engine.models_flax.config import Config
from jax_engine.models_flax.layers.heads import PoolerSpec, Projection
from jax_engine.models_flax.spec import ModelSpec
from jax_engine.pooling_params import POOLING_TYPES

# The loader puts what sentence-transformers' own files say under this key of the config.
EMBEDDER_KEY = "jax_engine_embedder"
SUFFIXES = (
    *("Model", "ForMaskedLM", "ForPreTraining"),
    *("ForSequenceClassification", "ForTokenClassification"),
    *("ForRewardModel", "ForProcessRewardModel"),
)
_TORCH_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
_QWEN_STEP_TAG = 151_651


def with_pooler(spec: ModelSpec, config: Config, suffix: str) -> ModelSpec:
    """`suffix` is what follows the family in the architecture's name."""
    embedder = Config(config.section(EMBEDDER_KEY), "sentence-transformers' files")
    if suffix == "ForSequenceClassification" or config.values.get("classifier_from_token"):
        pooler = _sequence_classifier(spec, config)
        if embedder.flag("is_cross_encoder", False):
            pooler = _cross_encoder(pooler, embedder)
    elif suffix == "ForTokenClassification":
        pooler = _token_classifier(spec, config)
    elif suffix in ("ForRewardModel", "ForProcessRewardModel"):
        pooler = _reward_model(spec, config, is_process=suffix == "ForProcessRewardModel")
    elif suffix in SUFFIXES or EMBEDDER_KEY in config.values:
        pooler = _embedder(spec, embedder)
    else:
        return spec
    length = min(embedder.size("max_length", spec.max_positions), spec.max_positions)
    return replace(spec, pooler=pooler, default_length=length)


def _check_supported(settings: Config) -> None:
    if obstacle := settings.text("unsupported", ""):
        raise ModelError(f"this sentence-transformers model has {obstacle}, which is not supported")
    for remark in settings.items("notices"):
        notice(remark)


def _embedder(spec: ModelSpec, settings: Config) -> PoolerSpec:
    _check_supported(settings)
    projections = tuple(
        Projection(
            f"{dense.text('path')}.linear",
            dense.size("out_features"),
            dense.flag("bias", True),
            _TORCH_ACTIVATIONS[dense.choice("activation", _TORCH_ACTIVATIONS)],
        )
        for dense in map(Config, settings.items("dense", dict))
    )
    prompts = Config(settings.section("prompts"), settings.file)
    return PoolerSpec(
        task="embed",
        pooling=settings.choice("pooling", POOLING_TYPES, "CLS" if spec.is_encoder else "LAST"),
        projections=projections,
        activation="normalize",
        activates=settings.flag("normalize", True),
        dimensions=settings.count("truncate_dim") or None,
        prefix=settings.text("prefix", ""),
        prompts=tuple((name, prompts.text(name, "")) for name in prompts.values),
        pools_prompt=settings.flag("include_prompt", True),
        lower_case=settings.flag("lower_case", False),
    )


def _sequence_classifier(spec: ModelSpec, config: Config) -> PoolerSpec:
    labels = _count_labels(config)
    if head := spec.classifier:
        return _classifier(config, head.pooling, head.dense, Projection(head.labels, labels))
    tokens = tuple(config.items("classifier_from_token"))
    methods = ["from_2_way_softmax", "no_post_processing"]
    if tokens:
        method = config.choice("method", methods, methods[len(tokens) != 2])
        if method == methods[0] and len(tokens) != 2:
            raise ModelError(
                f"{method} needs two tokens in 'classifier_from_token', false and true"
            )
        labels = 1 if method == methods[0] else len(tokens)
    pooler = _classifier(config, "LAST", Projection("score", labels, bias=False))
    padding = config.values.get("pad_token_id")
    has_padding = isinstance(padding, int) and not tokens
    return replace(pooler, label_tokens=tokens, padding_id=padding if has_padding else None)


def _token_classifier(spec: ModelSpec, config: Config) -> PoolerSpec:
    labels = _count_labels(config)
    if spec.classifier and spec.classifier.is_for_tokens_too:
        return _classifier(config, "ALL", spec.classifier.dense, Projection("classifier", labels))
    if spec.names.positions is not None:  # BERT and GPT-2 are older than the common head.
        return _classifier(config, "ALL", Projection("classifier", labels))
    has_bias = config.flag("token_classification_bias", True)
    return _classifier(config, "ALL", Projection("score", labels, has_bias))


def _cross_encoder(pooler: PoolerSpec, settings: Config) -> PoolerSpec:
    _check_supported(settings)
    pooler = replace(pooler, lower_case=settings.flag("lower_case", False))
    return _with_activation(pooler, settings.text("activation_fn", ""))


def _classifier(config: Config, pooling: str, *projections: Projection) -> PoolerSpec:
    problem = config.text("problem_type", "")
    is_independent = projections[-1].outputs == 1 or problem == "multi_label_classification"
    # A cross-encoder names its own, under either of two keys.
    older = config.text("sbert_ce_default_activation_function", "")
    named = Config(config.section("sentence_transformers")).text("activation_fn", older)
    pooler = PoolerSpec(
        task="classify",
        pooling=pooling,
        projections=projections,
        activation="sigmoid" if is_independent else "softmax",
        activates=problem != "regression",
    )
    return _with_activation(pooler, named)


def _with_activation(pooler: PoolerSpec, torch_class: str) -> PoolerSpec:
    kind = torch_class.rpartition(".")[2]
    if kind == "Sigmoid":
        return replace(pooler, activation="sigmoid", activates=True)
    if kind not in ("", "Identity"):
        raise ModelError(f"the cross-encoder's activation {torch_class!r} is not supported")
    return replace(pooler, activates=False) if kind else pooler


def _reward_model(spec: ModelSpec, config: Config, *, is_process: bool) -> PoolerSpec:
    inner = Projection("score.0", spec.hidden_size, activation="relu")
    return PoolerSpec(
        task="classify",
        pooling="STEP" if is_process else "ALL",
        projections=(inner, Projection("score.2", 2 if is_process else 1)),
        activation="softmax" if is_process else "sigmoid",
        activates=is_process,
        step_tag_id=_QWEN_STEP_TAG if is_process else None,
    )


def _count_labels(config: Config) -> int:
    return len(config.section("id2label")) or config.size("num_labels", 2)
