"""Resolves `speculative_config` for one model on one platform."""

from dataclasses import replace
from typing import Any

import jax

from jax_engine.models_flax.backbone import Backbone
from jax_engine.models_flax.decoder import Decoder
from jax_engine.models_flax.params.specs import MatrixSpec
from jax_engine.platforms.platform import Platform
from jax_engine.scheduler.proposers import DeviceProposer, PromptLookup, Proposer
from jax_engine.scheduler.scheduler import SchedulerConfig
from jax_engine.scheduler.speculation import SpeculationConfig, StepCost


def with_speculation(
    scheduler: SchedulerConfig, settings: dict[str, Any], model: Decoder, platform: Platform
) -> SchedulerConfig:
    drafter, most, seqs = model.drafter, settings["num_speculative_tokens"], scheduler.max_num_seqs
    proposer: Proposer
    if drafter is None:
        proposer = PromptLookup(settings["prompt_lookup_min"], settings["prompt_lookup_max"])
        draft_cost = StepCost()
    else:
        proposer = DeviceProposer()
        head = (
            drafter.output_head if isinstance(drafter, Decoder) else getattr(drafter, "head", None)
        )
        draft_cost = _step_cost(drafter, head or model.output_head, platform)
    # A step with more rows than the platform's usual batch is bound by its arithmetic.
    rows = max(seqs, most + 1, min(seqs * (most + 1), platform.max_num_seqs))
    speculation = SpeculationConfig(
        proposer=proposer,
        most_drafts=most,
        max_rows=min(rows, scheduler.max_num_batched_tokens),
        has_draft_model=isinstance(drafter, Decoder),
        adaptive=settings.get("adaptive", True),
        target_cost=_step_cost(model, model.output_head, platform),
        draft_cost=draft_cost,
    )
    return replace(scheduler, speculation=speculation)


def _step_cost(model: Backbone, head: object, platform: Platform) -> StepCost:
    moe = next((layer.moe for layer in model.spec.layers if layer.moe), None)
    chosen, expert = moe.top_k / moe.num_experts if moe else 0, model.spec.names.expert.format(0)
    dense = experts = multiplied = 0.0
    for param in jax.tree.leaves((model.stacks, head)):
        if isinstance(param, MatrixSpec) and param.role != "adapter":
            is_expert = expert in param.names[0]
            experts += param.device_bytes * is_expert
            dense += param.device_bytes * (not is_expert)
            weights = param.stack_size * param.outputs * param.inputs
            multiplied += weights * (chosen if is_expert else 1)
    token_cost = 2 * multiplied / platform.ridge_tokens
    return StepCost(dense_bytes=dense, expert_bytes=experts, chosen=chosen, token_cost=token_cost)
