"""The two evaluations, fitted to a Trainer's data, device and precision for one run."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_vla_eval.callback.held_out_part import HeldOutPart
from lightning_vla_eval.callback.keys import Mode, held_out_key, rollout_modes, task_keys
from lightning_vla_eval.callback.progress import TrainerProgress
from lightning_vla_eval.callback.settings import Settings
from lightning_vla_eval.callback.sharding import fitted_to_shards
from lightning_vla_eval.callback.weights import ScoredWeights, buffers_of_rank_zero
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.evaluation.held_out import HeldOutResult
from lightning_vla_eval.evaluation.isolation import eval_mode, kept_generators
from lightning_vla_eval.evaluation.mismatch import observation_mismatches
from lightning_vla_eval.evaluation.placement import Placement
from lightning_vla_eval.evaluation.rollout_result import RolloutResult
from lightning_vla_eval.evaluation.team import Team
from lightning_vla_eval.policy.networks import dtype_of, networks_of
from lightning_vla_eval.policy.protocol import Policy, check_policy


@dataclass
class Results:
    """One validation's results, with one held-out result for each loader. A sharded model has no ``weights``."""

    weights: ScoredWeights | None
    held_out: list[HeldOutResult] = field(default_factory=list)
    held_out_seconds: float = 0.0
    rollouts: RolloutResult | None = None
    rollout_seconds: float = 0.0

    @property
    def scores(self) -> dict[str, float]:
        """The held-out scores, by key."""
        scores: dict[str, float] = {}
        loaders = len(self.held_out)
        for index, result in enumerate(self.held_out):
            scores |= {held_out_key(name, index, loaders): score for name, score in result.scores.items()}
            scores |= {key: result.by_task[task] for task, key in task_keys(result.by_task, index, loaders).items()}
        return scores


class Evaluator:
    """Every rank must call the same methods in the same order."""

    def __init__(self, settings: Settings, trainer: Trainer, module: LightningModule, team: Team) -> None:
        if settings.policy is None and not hasattr(module, "configure_eval_policy"):
            raise TypeError(
                "VLAEvalCallback needs a policy: pass policy=lambda module: FlowPolicy(...), or define "
                f"configure_eval_policy() on {type(module).__name__}."
            )
        self._settings, self._trainer, self._module = settings, trainer, module
        self.team = team
        self._progress = TrainerProgress(trainer)
        self._is_checked = False
        self.held_out = HeldOutPart(settings, trainer, module, self.team, self._progress)
        self.runner = RolloutRunner(settings.rollouts, self.team) if settings.rollouts else None

    def close(self) -> None:
        if self.runner:
            self.runner.close()

    @cached_property
    def modes(self) -> dict[str, Mode]:
        """Each key of this run that can be monitored."""
        with self.policy() as (policy, _):
            return self.held_out.modes(policy) | (rollout_modes(self.runner.rollouts) if self.runner else {})

    def check(self) -> None:
        """Run one batch and a few control steps, once, so that a mistake costs seconds."""
        if self._is_checked:
            return
        self._is_checked = True
        with self.policy() as (policy, placement):
            if not self.held_out and not self.runner:
                raise ValueError(
                    "VLAEvalCallback has nothing to evaluate: give it a dataloader or rollouts, or give the Trainer "
                    "validation data."
                )
            self.held_out.check(policy, placement)
            if runner := self.runner:
                self.team.gather(lambda: runner.probe(policy, placement, self._compare_once(policy, placement)))

    def evaluate(self, with_rollouts: bool, step: int) -> Results:
        with self.policy() as (policy, placement), buffers_of_rank_zero(self._module, self.team):
            weights = None if placement.is_sharded else ScoredWeights(self._module, placement.networks, step)
            results, start = Results(weights), time.perf_counter()
            results.held_out = self.held_out.score(policy, placement)
            results.held_out_seconds = time.perf_counter() - start
            if self.runner and with_rollouts:
                results.rollouts = self.runner.run(policy, placement, self._progress)
                results.rollout_seconds = time.perf_counter() - start - results.held_out_seconds
        # Every key must be the same on all ranks, and only the clocks differ.
        results.held_out_seconds, results.rollout_seconds = self.team.lead(
            lambda: (results.held_out_seconds, results.rollout_seconds)
        )
        return results

    @contextmanager
    def policy(self) -> Iterator[tuple[Policy, Placement]]:
        """Built anew each time, in case it copies weights."""
        module, make, precision = self._module, self._settings.policy, self._trainer.precision_plugin
        with kept_generators(module.device), eval_mode([module]):
            policy = make(module) if make else module.configure_eval_policy()  # type: ignore[operator]
            check_policy(policy)
            cast_to = precision.convert_input(torch.zeros(0, dtype=torch.float32)).dtype
            dtype = dtype_of([module]) if cast_to == torch.float32 else cast_to
            placement = Placement(module.device, dtype, precision.val_step_context, networks_of(policy))
            with fitted_to_shards(placement, self._trainer.strategy.model or module) as placement:
                yield policy, placement

    def _compare_once(self, policy: Policy, placement: Placement) -> Callable[[Any], None]:
        """A function that compares the first rollout observation with a held-out batch."""
        held_out = self.held_out.first_observation() if self.team.rank == 0 else None
        read = getattr(policy, "read_inputs", lambda observation: observation)

        def compare(observation: Any) -> None:
            nonlocal held_out
            found = (
                [] if held_out is None else observation_mismatches(read(placement.move(held_out)), read(observation))
            )
            held_out = None
            if found:
                warnings.warn(
                    f"Rollout observations differ from held-out ones. {' '.join(found)} "
                    "Map them to the training format with Rollouts(prepare=...).",
                    stacklevel=2,
                )

        return compare
