"""Samples a policy on a held-out subset, and scores the samples with the torchmetrics classes."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vla_eval._arguments import InputError, check_count, check_name
from lightning_vla_eval._rng import derive_seed
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.held_out.examples import Example, as_list
from lightning_vla_eval.evaluation.held_out.subset import Batch, HeldOutSet, Read
from lightning_vla_eval.evaluation.inference import InferenceContext, isolate_rng, seed_rng
from lightning_vla_eval.metrics import ActionMSE, EnergyScore, ReverseKL, SampleSpread, VelocityLoss
from lightning_vla_eval.metrics.functional.residuals import Scores, full_mask, score_observations
from lightning_vla_eval.metrics.functional.scores import velocity_losses
from lightning_vla_eval.policy.batches import row_count, take_rows
from lightning_vla_eval.policy.protocol import Policy, check_chunks

MAX_SAMPLES = 4096
#: Past this many, tasks are more likely free text than tasks, and get no scores of their own.
MAX_TASKS = 200
SAMPLED = {"energy_score": EnergyScore, "action_mse": ActionMSE, "reverse_kl": ReverseKL, "sample_spread": SampleSpread}
_WITH_STANDARD_ERROR = ("energy_score", "action_mse", "velocity_loss")
_SHOWN_EXAMPLES = 4
#: Batches are scored together up to this many sampled values: on one small batch, torch's overhead exceeds the maths.
_MOST_HELD_VALUES = 2**20
#: Drawing noise shows in the time of small models only, and their noise fits in these 16 MB.
_MOST_CACHED_NOISE = 2**22


@dataclass(frozen=True)
class ScoreOptions:
    """How held-out samples are scored. :class:`Evaluator` describes each field, under the name of its argument."""

    num_samples: int = 8
    action_scale: Any = None
    action_groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    executed: int | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, minimum=2)
        if self.num_samples > MAX_SAMPLES:
            raise InputError(f"num_samples must be at most {MAX_SAMPLES}, got {self.num_samples}.")
        if (scale := self.action_scale) is not None and not (isinstance(scale, str) and scale == "std"):
            if isinstance(scale, str) or not isinstance(scale, Iterable):
                raise TypeError(f"action_scale must be 'std' or one number for each dimension, got {scale!r}.")
            object.__setattr__(self, "action_scale", tuple(map(float, scale)))
            if not all(0 < value < math.inf for value in self.action_scale):
                raise InputError(f"Each value of action_scale must be positive and finite, got {self.action_scale}.")
        for name, dimensions in self.action_groups.items():
            check_name("A group's name", name)
            if not isinstance(dimensions, Sequence) or not dimensions:
                raise InputError(f"The group {name!r} must be a list of action dimensions, got {dimensions!r}.")
            for dimension in dimensions:
                check_count(f"A dimension of the group {name!r}", dimension, minimum=0)
        if self.executed is not None:
            check_count("executed", self.executed)
        taken = {
            *SAMPLED,
            "velocity_loss",
            "energy_score_executed",
            "seconds",
            *(f"{n}_se" for n in _WITH_STANDARD_ERROR),
        }
        for name, metric in self.metrics.items():
            check_name("A metric's name", name)
            if not isinstance(metric, Metric):
                raise TypeError(f"metrics[{name!r}] must be an instance of torchmetrics.Metric, got {metric!r}.")
            if name in taken:
                raise InputError(f"val/{name} is logged already. Give your metric another name.")

    def parts(self) -> dict[str, tuple[slice, Any]]:
        """The steps and the dimensions of each part of a chunk that gets an energy score of its own, by its name."""
        parts = {
            f"by_group/energy_score/{name}": (slice(None), list(each)) for name, each in self.action_groups.items()
        }
        return ({"energy_score_executed": (slice(self.executed), slice(None))} if self.executed else {}) | parts

    def names(self, policy: Policy) -> list[str]:
        """The scores that a pass gives for this policy, whatever the data."""
        return [*SAMPLED, *self.parts(), *(["velocity_loss"] if hasattr(policy, "velocities") else []), *self.metrics]


@dataclass
class HeldOutResult:
    """The result of one pass over one loader.

    Attributes:
        scores: by name. Where examples have episodes, ``<name>_se`` is a score's standard error.
        by_task: the energy score, where there are several tasks.
        episodes: those that the examples come from.
        shown: a few samples ``(N, S, H, A)`` and their targets ``(N, H, A)`` to draw, with NaN where masked.
        fingerprint: of the data that was read.
    """

    scores: dict[str, float]
    by_task: dict[str, float]
    episodes: set[Hashable]
    shown: tuple[np.ndarray, np.ndarray] | None
    fingerprint: int


class ActionStats(NamedTuple):
    """What a held-out set holds: each action dimension's standard deviation (1 where it never varies), and the tasks."""

    deviations: list[float]
    tasks: set[str]


class NoiseCache:
    """Draws each held-out example's noise from its key alone, and keeps as much as is cheap to keep."""

    def __init__(self) -> None:
        self._cached: dict[object, tuple[np.ndarray, ...]] = {}
        self._room = _MOST_CACHED_NOISE

    def draw(self, seed: int, keys: Sequence[int], draws: int, shape: Sequence[int]) -> list[Tensor]:
        """The samples' noise ``(B, draws, *shape)``; then the velocity loss's ``(B, *shape)``, and its quantile."""
        if (parts := self._cached.get(identity := (seed, tuple(keys), draws, tuple(shape)))) is None:
            generators = [np.random.default_rng([seed, key]) for key in keys]
            quantiles = np.array([generator.random(dtype=np.float32) for generator in generators], dtype=np.float32)
            noise = np.stack([generator.standard_normal((draws + 1, *shape), np.float32) for generator in generators])
            parts, self._room = (noise[:, 1:], noise[:, 0], quantiles), self._room - noise.size - quantiles.size
            if self._room >= 0:
                self._cached[identity] = parts
        return [torch.from_numpy(part.copy()) for part in parts]  # a model may work in place


def score_held_out(
    policy: Policy,
    data: HeldOutSet,
    read: Read,
    context: InferenceContext,
    options: ScoreOptions,
    noise: NoiseCache,
    max_batches: int | None = None,
) -> HeldOutResult:
    """Score a policy that is in eval mode. Every rank must call it, and each gets the whole result."""
    scorer = _Scorer(options, options.names(policy), context.device, data.distributed)

    def sample(example: Example, keys: Sequence[int]) -> tuple[Tensor | None, ...]:
        shape = getattr(policy, "noise_shape", None)
        noises = list(
            map(context.upload, noise.draw(data.seed, keys, options.num_samples, (0,) if shape is None else shape))
        )
        # A stream may shuffle by the global RNG between its batches.
        with isolate_rng() if data.is_stream else nullcontext():
            seed_rng(derive_seed(data.seed, "sample", keys[0]), context.device)  # for a sampler with noise of its own
            return context.call(lambda: _run_policy(policy, example, noises, context))

    def score_share() -> tuple[Any, ...]:
        with (
            data.batches(read) as batches,
            context.progress("Held-out data", data.size) as advance,
            context.in_lockstep(sample, data.distributed) as sample_in_lockstep,
        ):
            for batch in islice(batches, max_batches):
                scorer.add(*_sample_chosen(batch, sample_in_lockstep, context.device))
                advance(len(batch.keys))
        return *scorer.by_example(), scorer.shown, data.fingerprint

    values, episodes, tasks, shown, fingerprints = zip(*data.distributed.gather(score_share), strict=True)
    by_name = dict(zip(_WITH_STANDARD_ERROR, np.concatenate(values).transpose(1, 2, 0), strict=True))
    if not by_name["energy_score"][1].any() and max_batches is None:
        raise InputError(
            "No held-out action counts: the data is empty, or all of it is masked. "
            "A mask is True where a value counts, the opposite of action_is_pad."
        )
    scores, by_episode = scorer.compute(), _group(label for part in episodes for label in part)
    for name, (totals, counts) in by_name.items():
        if (error := _clustered_error(*(_sums(by_episode, each) for each in (totals, counts)))) is not None:
            scores[f"{name}_se"] = error
    by_task = _group(None if label is None else str(label) for part in tasks for label in part)
    sums = zip(by_task[0], *(_sums(by_task, each).tolist() for each in by_name["energy_score"]), strict=True)
    means = dict(sorted((task, total / count) for task, total, count in sums if count))
    return HeldOutResult(
        scores,
        means if 1 < len(means) <= MAX_TASKS else {},
        set(by_episode[0]),
        next(filter(None, shown), None),
        sum(fingerprints),
    )


def action_stats(data: HeldOutSet, read: Read) -> ActionStats:
    """Read the chosen examples once, without the model. Every rank must call it."""

    def read_share() -> tuple[list[np.ndarray], set[str]]:
        moments, tasks = [], set()
        with data.batches(read) as batches:
            for example, _, chosen in batches:
                rows, actions = slice(None) if chosen is None else chosen, example.actions.to("cpu", torch.float64)
                counts = torch.ones_like(actions).bool() if example.mask is None else full_mask(example.mask, actions)
                values = np.ma.array(actions[rows].flatten(0, -2).numpy(), mask=~counts[rows].flatten(0, -2).numpy())
                moments.append(np.ma.stack([values.count(axis=0), values.mean(axis=0), values.var(axis=0)]).filled(0))
                if example.task is not None:
                    tasks.update(np.array(as_list(example.task), dtype=str)[rows].tolist())
        return moments, tasks

    parts = data.distributed.gather(read_share)
    counts, means, variances = np.stack([row for moments, _ in parts for row in moments], axis=1)
    weights = counts / np.maximum(counts.sum(axis=0), 1)
    mean = (weights * means).sum(axis=0)
    deviations = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(axis=0))
    is_constant = deviations <= 1e-7 * abs(mean)
    return ActionStats(np.where(is_constant, 1.0, deviations).tolist(), {task for _, tasks in parts for task in tasks})


def _sample_chosen(batch: Batch, sample: Any, device: torch.device) -> tuple[Sequence[Tensor | None], Any, Any]:
    """What ``_run_policy`` gives for a batch's chosen rows, and their episodes and tasks."""
    example, keys, rows = batch
    target = example.actions.to(device, copy=True)
    inputs = example.observation, target, None if example.mask is None else full_mask(example.mask, target)
    if rows is None:
        if len(keys) != len(target):
            raise InputError(
                f"Expected actions for the {len(keys)} examples of a held-out batch, got {tuple(target.shape)}."
            )
        return sample(Example(*inputs), keys), example.episode, example.task
    episodes, tasks = (
        None if each is None else [as_list(each)[row] for row in rows] for each in (example.episode, example.task)
    )
    if row_count(example.observation) == len(target):
        return sample(Example(*take_rows(inputs, rows)), keys), episodes, tasks
    # An opaque observation cannot be cut, so the other rows run too, and are dropped afterwards.
    by_row = dict(zip(rows, keys, strict=True))
    return (
        take_rows(sample(Example(*inputs), [by_row.get(row, 0) for row in range(len(target))]), rows),
        episodes,
        tasks,
    )


def _run_policy(
    policy: Any, example: Example, noises: list[Tensor], context: InferenceContext
) -> tuple[Tensor | None, ...]:
    """From one encoding: the samples, their target and its mask, and then any arguments of the velocity loss."""
    target, mask, draws = example.actions, example.mask, noises[0].shape[1]
    sample_noise, velocity_noise = (None, None) if getattr(policy, "noise_shape", None) is None else noises[:2]
    encoded = policy.encode(context.move(example.observation) if context.sharded else example.observation)
    samples = check_chunks(policy.sample_chunks(encoded, draws, sample_noise), len(target), draws)
    chunks = samples, target, mask
    if hasattr(policy, "target_steps"):
        steps = policy.target_steps(target.shape, samples.shape[2])
        chunks = samples, target[:, steps], None if mask is None else mask[:, steps]
    if samples.shape[2:] != chunks[1].shape[1:]:
        raise InputError(
            f"Expected chunks of the demonstrated shape {tuple(target.shape[1:])}, but the policy gave "
            f"{tuple(samples.shape[2:])}. Give the policy and the data the same chunk length and action size."
        )
    if not hasattr(policy, "velocities"):
        return chunks
    return *chunks, *policy.velocities(encoded, target.to(context.dtype, copy=True), velocity_noise, noises[2], mask)


class _Scorer:
    """Feeds one rank's batches to the metrics, without making the host wait for the device at each."""

    def __init__(
        self, options: ScoreOptions, names: list[str], device: torch.device, ranks: DistributedContext
    ) -> None:
        kinds: dict[str, Any] = {**SAMPLED, "velocity_loss": VelocityLoss}
        kinds |= {name: metric.clone for name, metric in options.metrics.items()}
        self._options, self._metrics = options, {name: kinds.get(name, EnergyScore)().to(device) for name in names}
        for metric in self._metrics.values():
            metric.reset()
            for part in (part for part in metric.modules() if isinstance(part, Metric)):
                # Through the evaluation's own ranks, which need not be all of the process group's.
                part.distributed_available_fn, part.dist_sync_fn = lambda: ranks.size > 1, partial(_all_gather, ranks)
        self._held: list[list[Tensor | None]] = []
        self._form, self._held_values = [None], 0
        self._rows: list[Tensor] = []
        self._labels: list[tuple[int, Any, Any]] = []
        self.shown: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, tensors: Sequence[Any], episodes: Any, tasks: Any) -> None:
        """Take what ``_run_policy`` gave for one batch."""
        form: list = [None if each is None else (each.shape[1:], each.dtype) for each in tensors]
        if form != self._form or self._held_values > _MOST_HELD_VALUES:
            self._flush()
        # Copied, as a compiled model may write its next result over this one.
        self._held.append([None if each is None else each.clone() for each in tensors])
        self._labels.append((len(tensors[0]), *(x.clone() if isinstance(x, Tensor) else x for x in (episodes, tasks))))
        self._form, self._held_values = form, self._held_values + tensors[0].numel()
        self.shown = self.shown or _shown(*tensors[:3])

    def by_example(self) -> tuple[np.ndarray, list[Hashable], list[Hashable]]:
        """Each example's score and whether it counts, ``(N, scores with a standard error, 2)``; its episode; its task."""
        self._flush()
        values = torch.cat(self._rows).cpu().numpy() if self._rows else np.zeros((0, len(_WITH_STANDARD_ERROR), 2))
        episodes, tasks = (_joined_labels([(batch[0], batch[column]) for batch in self._labels]) for column in (1, 2))
        return values, episodes, tasks

    def compute(self) -> dict[str, float]:
        """Each metric's value over all ranks."""
        values = {name: metric.compute() for name, metric in self._metrics.items()}
        for name, value in values.items():
            if not isinstance(value, Tensor | float | int) or torch.as_tensor(value).numel() != 1:
                raise InputError(f"metrics[{name!r}].compute() must return one number, got {value!r}.")
        return {name: float(value) for name, value in values.items()}

    def _flush(self) -> None:
        if not self._held:
            return
        joined: list = [None if column[0] is None else torch.cat(column) for column in zip(*self._held, strict=True)]
        (samples, target, mask), self._held, self._held_values = joined[:3], [], 0
        for name in self._options.metrics:
            counts = torch.ones_like(target, dtype=torch.bool) if mask is None else mask.clone()
            self._metrics[name].update(
                *(x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in (samples, target)), counts
            )
        scores = self._score(samples, target, mask) | (
            {"velocity_loss": velocity_losses(*joined[3:])} if joined[3:] else {}
        )
        for name, each in scores.items():
            self._metrics[name].update(each)
        zeros = torch.zeros_like(scores["energy_score"].values)
        kept = [scores.get(name, Scores(zeros, zeros)) for name in _WITH_STANDARD_ERROR]
        columns = [
            column for each in kept for column in (each.values, zeros + 1 if each.counted is None else each.counted)
        ]
        self._rows.append(torch.stack(columns, dim=1).unflatten(1, (-1, 2)))

    def _score(self, samples: Tensor, target: Tensor, mask: Tensor | None) -> dict[str, Scores]:
        """Each example's scores by our metrics. Those over whole chunks share their residuals and distances."""
        options, size = self._options, target.shape[-1]
        for name, dimensions in options.action_groups.items():
            if max(dimensions) >= size:
                raise InputError(
                    f"Actions have dimensions 0 to {size - 1}, but the group {name!r} names {max(dimensions)}."
                )
        if options.action_scale is not None:
            if len(options.action_scale) != size:
                raise InputError(
                    f"Actions have {size} dimensions, but action_scale has {len(options.action_scale)} values."
                )
            scale = torch.tensor(options.action_scale, dtype=torch.float32).to(target.device, non_blocking=True)
            samples, target = samples / scale, target / scale
        formulas = [self._metrics[name].formula for name in SAMPLED]
        scores = dict(zip(SAMPLED, score_observations(formulas, samples, target, mask), strict=True))
        for name, (steps, dimensions) in options.parts().items():
            # A target without a dimension of steps is one step.
            part = (
                (..., steps, *[slice(None)] * (target.ndim - 3), dimensions) if target.ndim > 2 else (..., dimensions)
            )
            inputs = samples[part], target[part], None if mask is None else mask[part]
            (scores[name],) = score_observations([self._metrics[name].formula], *inputs)
        return scores


def _all_gather(ranks: DistributedContext, state: Tensor, group: Any = None) -> list[Tensor]:
    return [each.to(state.device) for each in ranks.gather(state.cpu)]


def _joined_labels(batches: Sequence[tuple[int, Any]]) -> list[Hashable]:
    """One label for each row, from each batch's size and labels, which may be None."""
    if batches and all(isinstance(each, Tensor) and each.shape[1:] == batches[0][1].shape[1:] for _, each in batches):
        return as_list(torch.cat([labels for _, labels in batches]))  # one wait for the device
    return [label for size, labels in batches for label in ([None] * size if labels is None else as_list(labels))]


def _group(labels: Iterable[Hashable]) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and for each row its label's place among them plus one, or 0 where it has none."""
    places: dict[Hashable, int] = {None: 0}
    numbers = np.array([places.setdefault(label, len(places)) for label in labels], dtype=int)
    return list(places)[1:], numbers


def _sums(groups: tuple[list[Any], np.ndarray], values: np.ndarray) -> np.ndarray:
    return np.bincount(groups[1], values, len(groups[0]) + 1)[1:]


def _clustered_error(totals: np.ndarray, counts: np.ndarray) -> float | None:
    """The standard error of the mean, with each episode as one cluster: its frames are far from independent."""
    if (clusters := np.count_nonzero(counts)) < 2:
        return None
    residuals = totals - counts * totals.sum() / counts.sum()
    return float(np.sqrt(clusters / (clusters - 1) * np.square(residuals).sum()) / counts.sum())


def _shown(samples: Tensor, target: Tensor, mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """A few rows from across the batch, as ``(N, S, H, A)`` and ``(N, H, A)``."""
    rows = np.unique(np.linspace(0, len(target) - 1, _SHOWN_EXAMPLES).astype(int)).tolist()
    both = torch.cat([samples[rows].float(), target[rows, None].float()], dim=1)
    if mask is not None:
        both = both.where(mask[rows, None], math.nan)
    chunks = both.reshape(*both.shape[:2], target.shape[1] if target.ndim > 2 else 1, -1).cpu().numpy()
    return chunks[:, :-1], chunks[:, -1]
