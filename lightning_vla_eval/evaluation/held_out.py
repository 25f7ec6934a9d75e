"""The held-out pass: sample the policy on demonstrations that it was not trained on, and score the samples."""

import math
from collections.abc import Collection, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval.evaluation.breakdown import Breakdown
from lightning_vla_eval.evaluation.example import Example
from lightning_vla_eval.evaluation.held_out_set import HeldOutSet, Pick
from lightning_vla_eval.evaluation.isolation import derive_seed, kept_generators, seed_generators
from lightning_vla_eval.evaluation.lockstep import in_step
from lightning_vla_eval.evaluation.placement import Placement
from lightning_vla_eval.evaluation.progress import Progress, no_progress
from lightning_vla_eval.evaluation.scorer import Sampled, Scorer
from lightning_vla_eval.evaluation.tally import Labels, Tally, as_list
from lightning_vla_eval.metrics.functional.inputs import full_mask
from lightning_vla_eval.policy.batches import row_count, take_rows
from lightning_vla_eval.policy.protocol import Policy, check_chunks

#: Past this many, tasks are more likely free text than tasks, and get no scores of their own.
MAX_TASKS = 200
_WHOLE_CHUNKS = Breakdown()
_WITH_STANDARD_ERROR = ("energy_score", "action_mse", "velocity_loss")
_SHOWN_EXAMPLES = 4


@dataclass
class HeldOutResult:
    """One pass.

    Attributes:
        scores: by name. Where examples have episodes, ``<name>_se`` is a score's standard error.
        by_task: the energy score, where there are several tasks.
        episodes: those that the examples come from.
        samples, target: a few chunks to show, ``(N, S, H, A)`` and ``(N, H, A)``, NaN where masked.
    """

    scores: dict[str, float]
    by_task: dict[str, float]
    episodes: set[Hashable]
    samples: np.ndarray | None = None
    target: np.ndarray | None = None


def score_names(policy: Policy, breakdown: Breakdown = _WHOLE_CHUNKS) -> list[str]:
    """The scores that a pass gives for this policy, whatever the data."""
    return [*breakdown.names, *(["velocity_loss"] if hasattr(policy, "velocities") else [])]


def are_scored_apart(tasks: Collection[str]) -> bool:
    return 1 < len(tasks) <= MAX_TASKS


def score_held_out(
    policy: Policy,
    data: HeldOutSet,
    num_samples: int = 8,
    placement: Placement | None = None,
    progress: Progress = no_progress,
    max_batches: int | None = None,
    breakdown: Breakdown = _WHOLE_CHUNKS,
) -> HeldOutResult:
    """Score a policy. An example's noise is the same at every pass. In a team, every rank gets the whole result."""
    where, names = placement or Placement.of(policy), score_names(policy, breakdown)

    def sample(example: Example, keys: list[int]) -> Sampled:
        # Kept, so that a stream which shuffles by the global generators comes in the order it was chosen in.
        with kept_generators(torch.device("cpu")) if data.is_stream else nullcontext():
            return where.call(lambda: _run_policy(policy, example, keys, num_samples, data, where))

    def score_share() -> tuple[Tally, tuple[np.ndarray, ...]]:
        tally, shown = Tally(names), None
        scorer = Scorer(breakdown, tally)
        with (
            where.evaluating(policy),
            progress("Held-out data", len(data)) as advance,
            in_step(sample, data.team, where) as sample_in_step,
        ):
            for batch, pick in islice(data, max_batches):
                example, keys = _chosen(batch, pick, where.device)
                sampled = sample_in_step(example, keys)
                scorer.add(sampled, Labels(len(keys), example.episode, example.task))
                shown = shown or _shown(*sampled.chunks)
                advance(len(pick.keys))
        scorer.flush()
        tally.settle()
        return tally, shown or ()

    shares, tally = data.team.gather(score_share), Tally(names)
    for share, _ in shares:
        tally.merge(share)
    if not tally.overall[1].any() and max_batches is None:
        raise ValueError(
            "No held-out action counts: the data is empty, or all of it is masked. "
            "A mask is True where a value counts, the opposite of action_is_pad."
        )
    return _result(tally, next((shown for _, shown in shares if shown), ()))


def _result(tally: Tally, shown: tuple[np.ndarray, ...]) -> HeldOutResult:
    scores = {name: tally.mean(name) for name in tally.names}
    for name in _WITH_STANDARD_ERROR:
        if name in tally.names and (error := tally.standard_error(name)) is not None:
            scores[f"{name}_se"] = error
    tasks = {str(task): sums for task, sums in tally.by_task.items() if sums[1].any()}
    by_task = {task: tally.mean("energy_score", tasks[task]) for task in sorted(tasks) if are_scored_apart(tasks)}
    return HeldOutResult(scores, by_task, set(tally.by_episode), *shown)


def _chosen(batch: Example, pick: Pick, device: torch.device) -> tuple[Example, list[int]]:
    """The picked rows and their keys, with a mask of the actions' shape."""
    target = batch.actions.to(device, copy=True)
    mask = None if batch.mask is None else full_mask(batch.mask, target)
    example, keys, rows = replace(batch, actions=target, mask=mask), list(pick.keys), pick.rows
    if rows is not None and row_count(example.observation) == len(target):
        episode, task = (
            None if each is None else [as_list(each)[row] for row in rows] for each in (batch.episode, batch.task)
        )
        observation, actions, counts = take_rows((example.observation, target, mask), rows)
        example = Example(observation, actions, counts, episode, task)
    elif rows is not None:
        # An opaque observation cannot be cut, so the other rows run too, and are masked.
        by_row = dict(zip(rows, keys, strict=True))
        keys = [by_row.get(row, 0) for row in range(len(target))]
        counts = full_mask(torch.tensor([row in by_row for row in range(len(target))]), target)
        example = replace(example, mask=counts if mask is None else mask & counts)
    if len(keys) != len(example.actions):
        raise ValueError(
            f"Expected actions for the {len(keys)} examples of a held-out batch, got {tuple(target.shape)}."
        )
    return example, keys


def _run_policy(
    policy: Any, example: Example, keys: list[int], draws: int, data: HeldOutSet, placement: Placement
) -> Sampled:
    """The samples and the velocity loss's arguments, from one encoding."""
    target, mask, shape = example.actions, example.mask, getattr(policy, "noise_shape", None)
    *noises, quantile = map(placement.upload, data.noise.draw(keys, draws, (0,) if shape is None else shape))
    sample_noise, velocity_noise = (None, None) if shape is None else noises
    # For a sampler with noise of its own.
    seed_generators(derive_seed(data.seed, "sample", keys[0]), placement.device)
    observation = placement.move(example.observation) if placement.is_sharded else example.observation
    context = policy.encode(observation)
    samples = check_chunks(policy.sample_chunks(context, draws, sample_noise), len(target), draws)
    chunks = samples, target, mask
    if hasattr(policy, "target_steps"):
        steps = policy.target_steps(target.shape, samples.shape[2])
        chunks = samples, target[:, steps], None if mask is None else mask[:, steps]
    if samples.shape[2:] != chunks[1].shape[1:]:
        raise ValueError(
            f"Expected chunks of the demonstrated shape {tuple(target.shape[1:])}, but the policy gave "
            f"{tuple(samples.shape[2:])}. Give the policy and the data the same chunk length and action size."
        )
    if not hasattr(policy, "velocities"):
        return Sampled(chunks, ())
    actions = target.to(placement.dtype, copy=True)
    return Sampled(chunks, policy.velocities(context, actions, velocity_noise, quantile, mask))


def _shown(samples: Tensor, target: Tensor, mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """A few rows from across the batch, as ``(N, S, H, A)`` and ``(N, H, A)``."""
    rows = np.unique(np.linspace(0, len(target) - 1, _SHOWN_EXAMPLES).astype(int)).tolist()
    both = torch.cat([samples[rows].float(), target[rows, None].float()], dim=1)
    if mask is not None:
        both = both.where(mask[rows, None], math.nan)
    chunks = both.reshape(*both.shape[:2], target.shape[1] if target.ndim > 2 else 1, -1).cpu().numpy()
    return chunks[:, :-1], chunks[:, -1]
