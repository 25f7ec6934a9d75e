"""The evaluator: the one path from a policy to its numbers, which the callback, the commands and plain loops share."""

import re
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torchmetrics import Metric

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.evaluation.checks.conventions import observation_mismatches
from lightning_vla_eval.evaluation.checks.demonstrations import convention_mismatch
from lightning_vla_eval.evaluation.checks.leaks import TrainingEpisodes, shares_examples, shares_numbering
from lightning_vla_eval.evaluation.checks.samples import sample_findings
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.held_out.examples import Example
from lightning_vla_eval.evaluation.held_out.loaders import flatten_loaders
from lightning_vla_eval.evaluation.held_out.options import Scale, ScoreOptions
from lightning_vla_eval.evaluation.held_out.passes import HeldOutPasses
from lightning_vla_eval.evaluation.held_out.scoring import MAX_TASKS
from lightning_vla_eval.evaluation.inference import InferenceContext, no_progress, progress_bar
from lightning_vla_eval.evaluation.result import Mode, Result, held_out_key, named_loaders, rollout_keys, task_keys
from lightning_vla_eval.evaluation.rollout.runner import Inspect, RolloutRunner
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.policy.protocol import Policy
from lightning_vla_eval.records import Episode
from lightning_vla_eval.records.types import as_stored
from lightning_vla_eval.sim.simulator import Job
from lightning_vla_eval.sim.worker import SimulatorError

_FLATTERED = "so the val/ scores will look better than they are. Hold out whole episodes, as split_by_episode does."


class Evaluator:
    """Scores a policy on held-out demonstrations and plays it in a simulator. It needs no Trainer.

    Use it in a ``with`` block, which keeps the simulators' workers warm between evaluations. It leaves the networks and
    the RNG state as it found them. Where ``torch.distributed`` is initialised, every rank must make the same calls:
    they share out the examples and the episodes, and each gets the whole result.

    Args:
        dataloader: the held-out data: a loader, a list or a dict of loaders, or a list of ready batches.
        rollouts: what to play in a simulator, by default on the ``"validation"`` split.
        unpack: ``unpack(batch) -> Example``; the default reads ``(observation, actions)`` pairs and LeRobot's dicts.
        num_samples: chunks drawn for each observation.
        max_examples: the size of a fixed, seeded subset spread over each held-out set. ``None`` takes all, and 0
            leaves the held-out pass out.
        name: put before each key, as in ``<name>/rollout/score``.
        seed: picks the held-out subset and its noise.
        action_scale: what each action dimension is divided by before it is scored, so that a gripper or a unit does
            not drown the rest. ``"std"`` takes the held-out actions' standard deviations, and a wide scale for a
            dimension that is as good as constant. ``None`` keeps the data's units.
        action_groups: named lists of action dimensions, each of which gets an energy score of its own.
        executed: the first steps of a chunk that get an energy score of their own; by default those that the
            rollouts execute.
        metrics: torchmetrics of your own, each logged as ``val/<name>``. A copy gets ``update(samples, target, mask)``
            with ``(B, S, H, A)``, ``(B, H, A)`` and a boolean ``(B, H, A)``, in the data's units.
        training_dataloader: the training data. You are warned where the held-out data is part of it, and a dataset
            that it reads in workers is never read in this process.
        max_batches: where to cut a held-out stream that never ends.
        distributed: the processes that share the work; by default all of ``torch.distributed``'s. To evaluate on one
            rank alone, pass ``DistributedContext()``.

    Attributes:
        dataloader: assign other data to have a new subset chosen. The scale is kept, so that a curve keeps its unit.
        scales: by loader name (``""`` for a single loader), the scale in use, or None for the data's units. A loader's
            first pass fills it in. An entry goes before ``action_scale``, unless its length does not fit the actions.
            Clear it to have new data give a new scale.
        trial_chunks: after :meth:`check`, the ``sampled_chunks`` that a result of the same weights would hold.
        findings: the warnings given so far, by kind.
        cautions: those of them that concern the set-up, and so go into every result.

    Example:
        >>> import torch
        >>> from lightning_vla_eval import SamplerPolicy
        >>> held_out = [(torch.zeros(4, 3), torch.ones(4, 8, 2))]  # one batch of observations and actions
        >>> policy = SamplerPolicy(lambda observation, noise: 1 + 0.1 * noise, noise_shape=(8, 2))
        >>> with Evaluator(dataloader=held_out) as evaluator:
        ...     round(evaluator.evaluate(policy).metrics["val/action_mse"], 2)
        0.01
    """

    def __init__(
        self,
        *,
        dataloader: Any = None,
        rollouts: Rollouts | None = None,
        unpack: Callable[[Any], Example] | None = None,
        num_samples: int = 8,
        max_examples: int | None = 2048,
        name: str | None = None,
        seed: int = 0,
        action_scale: Sequence[float] | Literal["std"] | None = "std",
        action_groups: Mapping[str, Sequence[int]] | None = None,
        executed: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
        training_dataloader: Any = None,
        max_batches: int | None = None,
        distributed: DistributedContext | None = None,
    ) -> None:
        check_count("seed", seed, minimum=0)
        check_count("max_examples", max_examples or 0, minimum=0)
        check_count("max_batches", 1 if max_batches is None else max_batches)
        if rollouts is not None and not isinstance(rollouts, Rollouts):
            raise TypeError(f"rollouts must be Rollouts(suite, ...), got {type(rollouts).__name__}.")
        if name is not None and not re.fullmatch(r"[\w.\-]+", name):
            raise InputError(f"name may hold letters, digits and . _ - only, got {name!r}.")
        if metrics is not None and not hasattr(metrics, "items"):
            raise TypeError(
                f"metrics must map names to metrics, as in {{'gripper': GripperAccuracy()}}, got {metrics!r}."
            )
        if executed is None and rollouts:
            executed = rollouts.execute or rollouts.suite.default_execute
        own_metrics = dict(metrics.items()) if metrics else {}
        options = ScoreOptions(num_samples, action_scale, dict(action_groups or {}), executed, own_metrics)
        self._held_out, self._distributed = HeldOutPasses(options, unpack, int(seed), max_batches), distributed
        self.dataloader, self.training_dataloader, self.max_examples = dataloader, training_dataloader, max_examples
        self.rollouts = rollouts and rollouts.with_default_split("validation")
        #: A result without numbers, which knows the keys' prefix and modes.
        self.empty_result = Result(name=name, higher_is_better={k: m.higher_is_better for k, m in own_metrics.items()})
        #: The callback adds each training batch, to find held-out episodes among them.
        self.training_episodes = TrainingEpisodes()
        self.findings: dict[str, str] = {}
        self.cautions: dict[str, str] = {}
        self._checked: set[str] = set()
        self.scales: dict[str, list[float] | None] = {}
        self.trial_chunks: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def __enter__(self) -> "Evaluator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the simulators' workers."""
        if runner := vars(self).get("runner"):
            runner.close()

    @property
    def action_scale(self) -> Scale:
        """As the argument: None, ``"std"`` or a tuple. ``scales`` holds the numbers in use."""
        return self._held_out.options.action_scale

    @action_scale.setter
    def action_scale(self, scale: Scale) -> None:
        self._held_out.options = replace(self._held_out.options, action_scale=scale)

    @cached_property
    def distributed(self) -> DistributedContext:
        """The processes that share the work."""
        return self._distributed or DistributedContext.detect()

    @cached_property
    def runner(self) -> RolloutRunner | None:
        """Plays the rollouts. Assign another to share its workers between evaluators."""
        return RolloutRunner(self.rollouts, self.distributed) if self.rollouts else None

    def evaluate(
        self,
        policy: Policy,
        *,
        held_out: bool = True,
        rollouts: bool = True,
        videos: bool = False,
        context: InferenceContext | None = None,
        jobs: Sequence[Job] | None = None,
        on_episode: Callable[[Episode], object] = lambda _: None,
    ) -> Result:
        """Run the checks, the held-out pass and the rollouts. What a check finds is a warning, given once.

        Args:
            policy: such as a :class:`FlowPolicy` or a :class:`SamplerPolicy`.
            held_out, rollouts: False leaves that part out this time.
            videos: also film each condition's first failure, for :class:`RunWriter`.
            context: the device and precision; by default those of the policy's weights.
            jobs, on_episode: as in :meth:`RolloutRunner.run`, for work that is resumed.

        Returns:
            A :class:`Result`, whose ``metrics`` are the logged keys and their values.
        """
        result, seconds, start = replace(self.empty_result, rank=self.distributed.rank), {}, time.perf_counter()
        of_actions: list[str] = []
        with self._evaluating(policy, context) as context:
            if held_out and self._held_out.sets:
                result = replace(result, **self._score(policy, context))
                seconds["val/seconds"], start = time.perf_counter() - start, time.perf_counter()
            if rollouts and (runner := self.runner):
                inspect, known = self._observation_check(policy, context), len(runner.findings)
                played = runner.run(policy, context, jobs=jobs, on_episode=on_episode, inspect=inspect)
                seconds["rollout/seconds"] = time.perf_counter() - start
                of_actions = [*runner.findings.values()][known:]  # an earlier one was of other weights
                result = replace(
                    result, episodes=played.episodes, protocol=played.protocol, suite=runner.rollouts.suite
                )
                try:
                    result = replace(result, videos=list(runner.film(played)) if videos and not result.rank else [])
                except SimulatorError as error:
                    warnings.warn(f"The failures could not be filmed: {error}", stacklevel=2)
            self._check_demonstrations(is_whole=True)
        cautions = [*self.cautions.values(), *of_actions]
        return replace(result, seconds=self.distributed.on_rank_zero(lambda: seconds), cautions=cautions)

    def check(
        self, policy: Policy, *, by_task: bool = False, context: InferenceContext | None = None
    ) -> dict[str, Mode]:
        """Score one batch and play a few chunks, so that a mistake costs seconds. Call it before a long training run.

        Args:
            policy, context: as in :meth:`evaluate`.
            by_task: also list the held-out tasks' keys, which takes a pass over the data.

        Returns:
            The mode of each key that can be monitored.
        """
        with self._evaluating(policy, context) as context:
            self.trial_chunks = self._score(policy, context, is_trial=True)["sampled_chunks"]
            if runner := self.runner:
                self.distributed.gather(lambda: runner.probe(policy, context, self._observation_check(policy, context)))
            self._check_demonstrations(is_whole=False)
            keys: list[str] = []
            for name, data in self._held_out.sets.items() if by_task else ():
                if 1 < len(tasks := data.tasks(self._held_out.reader(name, context))) <= MAX_TASKS:
                    keys += task_keys(tasks, name).values()
        return self.possible_keys(policy) | self.empty_result.modes_of(keys)

    def possible_keys(self, policy: Policy | None = None) -> dict[str, Mode]:
        """The mode of each key that can be monitored, apart from the tasks', for this policy or for any."""
        names = self._held_out.options.names(policy)
        keys = [held_out_key(name, loader) for loader in self._loaders() for name in names]
        keys += ["val/seconds"] if keys else []
        return self.empty_result.modes_of(keys + (rollout_keys(self.runner.rollouts) if self.runner else []))

    def check_for_leaks(self) -> None:
        """Warn where the held-out data is part of ``training_dataloader``. Only the first call with both looks."""
        training, loaders = flatten_loaders(self.training_dataloader), self._loaders().values()
        if training and loaders and self.distributed.rank == 0 and "leak" not in self._checked:
            self._checked.add("leak")
            if any(shares_examples(ours, theirs) for ours in loaders for theirs in training):
                self.add_caution("leak", f"The held-out set shares examples with the training set, {_FLATTERED}")

    def forget_data(self) -> None:
        """Drop the loaders and the subsets, so that their memory is freed."""
        self.dataloader = self.training_dataloader = None
        self._held_out.forget()

    def warn_once(self, kind: str, message: str) -> None:
        """Warn on rank 0, unless a finding of this kind has been reported."""
        if self.distributed.rank == 0 and kind not in self.findings:
            self.findings[kind] = message
            warnings.warn(message, stacklevel=2)

    def add_caution(self, kind: str, message: str) -> None:
        """Warn once of a fault in the set-up, and put it in the ``cautions`` of each result from now on."""
        self.cautions[kind] = message
        self.warn_once(kind, message)

    def _loaders(self) -> dict[str, Any]:
        return {} if self.max_examples == 0 else named_loaders(self.dataloader)

    @contextmanager
    def _evaluating(self, policy: Policy, context: InferenceContext | None) -> Iterator[InferenceContext]:
        """Put the policy in eval mode, and choose the held-out subsets where the loaders are new."""
        loaders, ranks = self._loaders(), self.distributed
        if not loaders and not self.runner:
            raise InputError(
                "There is nothing to evaluate: give held-out data as dataloader, or rollouts, or both. A command takes "
                "them from --config, and a simulator also from --suite."
            )
        context = context or InferenceContext.of(policy, progress=no_progress if ranks.rank else progress_bar)
        with context.evaluating(policy), ranks.rank_zero_buffers(context.networks):
            self._held_out.choose(loaders, flatten_loaders(self.training_dataloader), self.max_examples, ranks, context)
            self.check_for_leaks()
            yield context

    def _score(self, policy: Policy, context: InferenceContext, is_trial: bool = False) -> dict[str, Any]:
        """The result's fields from a held-out pass over each loader, or for a trial over its first batch."""
        passes, scores, chunks, details = self._held_out, dict[str, float](), {}, {}
        for loader in passes.sets:
            if found := passes.score(loader, policy, context, self.scales, is_trial):
                scores |= {held_out_key(name, loader): score for name, score in found.scores.items()}
                scores |= {key: found.by_task[task] for task, key in task_keys(found.by_task, loader).items()}
                chunks[held_out_key("sampled_chunks", loader)], details[loader] = found.shown, found.detail
                for finding in sample_findings(found, passes.options.num_samples):
                    self.warn_once(*finding)
                if not is_trial:
                    self.scales[loader] = found.scale
                    self._check_repeats(loader, policy)
                    self._check_episodes(loader, {*found.labels.episodes} - {None}, context)
            elif not is_trial:
                raise InputError(
                    "No held-out action counts: the data is empty, or all of it is masked. "
                    "A mask is True where a value counts, the opposite of action_is_pad."
                )
        protocol = {
            "action_scale": {loader: self.scales.get(loader) for loader in passes.sets},
            "num_samples": passes.options.num_samples,
            "max_examples": self.max_examples,
            "seed": passes.seed,
        }
        return {
            "scores": scores,
            "sampled_chunks": chunks,
            "details": details,
            "held_out_protocol": as_stored(protocol),
        }

    def _check_episodes(self, loader: str, episodes: set[Hashable], context: InferenceContext) -> None:
        """Warn where training has used held-out episodes. Equal numbers alone may come from two datasets."""
        shared, check = self.training_episodes.among(episodes), f"episodes/{loader}"
        if not shared or self.distributed.rank or check in self._checked:
            return
        self._checked.add(check)
        if shares_numbering(self._loaders()[loader], flatten_loaders(self.training_dataloader)) or (
            (first := self._held_out.first_example(loader, context)) and self.training_episodes.have_steps_of(first)
        ):
            self.add_caution(
                "leak",
                f"{len(shared)} of the {len(episodes)} held-out episodes, such as episode_index "
                f"{min(shared, key=str)}, also turn up in training, {_FLATTERED}",
            )

    def _check_repeats(self, loader: str, policy: Policy) -> None:
        if self._held_out.sets[loader].has_changed(getattr(policy, "noise_shape", None) is None):
            self.add_caution(
                "changing data",
                "The held-out data differs from one pass to the next, so the val/ curves move even where the weights "
                "do not. It is being changed, or it shuffles or augments with randomness that cannot be seeded.",
            )

    def _check_demonstrations(self, is_whole: bool) -> None:
        """Compare the actions of the whole subsets, or of a trial's batches, with the suite's, where both are known."""
        if not self.runner or not (space := self.runner.action_space):
            return
        by_loader, size = self._held_out.stats if is_whole else self._held_out.first_stats, len(space.low)
        found = [convention_mismatch(stats[size], space, is_whole) for stats in by_loader.values() if size in stats]
        # Beside a loader that fits the suite, one that does not is another robot's.
        if found and all(found):
            self.add_caution("demonstrations", str(found[0]))

    def _observation_check(self, policy: Policy, context: InferenceContext) -> Inspect:
        """A function that compares a rollout's observations with a held-out batch, or None where that has been done."""
        if self.distributed.rank or not self._held_out.sets or "observations" in self._checked:
            return None
        self._checked.add("observations")
        first = self._held_out.first_example(next(iter(self._held_out.sets)), context)
        read = getattr(policy, "read_inputs", lambda observation: observation)

        def compare(observation: Any) -> None:
            if first and (found := observation_mismatches(read(context.move(first.observation)), read(observation))):
                advice = "Map them to the training format with Rollouts(prepare=...)."
                self.add_caution(
                    "observations", f"Rollout observations differ from held-out ones. {' '.join(found)} {advice}"
                )

        return compare
