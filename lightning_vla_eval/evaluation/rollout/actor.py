"""Calls the policy on a batch of simulator observations, and turns its chunks into the actions that run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval._rng import derive_seed
from lightning_vla_eval.evaluation.checks.state import AT_END, StateCheck
from lightning_vla_eval.evaluation.held_out.loaders import seeded
from lightning_vla_eval.evaluation.inference import InferenceContext, seed_rng
from lightning_vla_eval.evaluation.rollout.scheduler import RunningEpisode
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.policy.per_episode import PerEpisode
from lightning_vla_eval.policy.protocol import Policy, check_chunks
from lightning_vla_eval.sim.execution import ChunkExecutor
from lightning_vla_eval.sim.simulator import ActionSpace, Observed
from lightning_vla_eval.sim.suite import IMAGE_PREFIX

Infer = Callable[..., np.ndarray]


class Actor:
    """Drives one policy during one evaluation.

    Args:
        inspect: is shown the first batch as the policy is about to get it.
        checks_state: refuse a policy whose answer depends on earlier calls.

    Attributes:
        execute: how many actions of a chunk run. The suite's default shrinks to fit a shorter chunk.
        ensemble: the rollouts', or else the policy's.
    """

    def __init__(
        self,
        policy: Policy,
        rollouts: Rollouts,
        context: InferenceContext,
        inspect: Callable[[Any], None] | None = None,
        checks_state: bool = False,
    ) -> None:
        if isinstance(policy, PerEpisode) and context.sharded:
            raise InputError("PerEpisode does not run on a sharded model. Evaluate the saved checkpoints with `watch`.")
        own = getattr(policy, "ensemble", None)  # a model may use the name for something else
        is_decay = type(own) in (int, float) and rollouts.ensemble is None
        self.ensemble = replace(rollouts, ensemble=own).ensemble if is_decay else rollouts.ensemble
        usual = rollouts.suite.default_execute if self.ensemble is None else 1
        self.history, self.execute = policy.history, rollouts.execute or usual
        self._checks_state = checks_state and getattr(policy, "repeats", True)
        self._policy, self._rollouts, self._context, self._inspect = policy, rollouts, context, inspect
        self._noise_shape, self._calls = getattr(policy, "noise_shape", None), 0
        self._latencies = {each.name: rollouts.latency + each.policy_latency for each in rollouts.suite.conditions}
        # An episode's state goes with it, however it ends.
        self._executors = WeakKeyDictionary[RunningEpisode, ChunkExecutor]()
        self._policies = WeakKeyDictionary[RunningEpisode, Policy]()
        self._check: StateCheck | None = None
        self._latest: np.ndarray | None = None

    def act(self, episodes: Sequence[RunningEpisode], space: ActionSpace, infer: Infer | None = None) -> np.ndarray:
        """The next ``(B, execute, A)`` actions of these episodes. A sharded model passes its own ``infer``."""
        rows, infer, shape = [each.observed for each in episodes], infer or self.infer, self._noise_shape
        if self._checks_state:
            is_per_episode = isinstance(self._policy, PerEpisode)
            self._check = self._check or StateCheck(partial(self._start_asking, rows, infer), is_per_episode)
            self._check.before_call(self._calls, self._latest)
        noise = (
            None
            if shape is None
            else np.stack([each.noise.standard_normal((1, *shape), np.float32) for each in episodes])
        )
        if isinstance(self._policy, PerEpisode):
            parts = [
                self._infer_own(self._policy, each, noise if noise is None else noise[at : at + 1])
                for at, each in enumerate(episodes)
            ]
            chunks = np.concatenate(parts)
        else:
            chunks = infer(rows, noise, derive_seed(self._rollouts.seed, episodes[0].job.scene, self._calls))
        self._calls, self._latest = self._calls + 1, chunks[-1]
        actions = self._executed(chunks, len(space.low))
        for at, episode in enumerate(episodes):
            if (latency := self._latencies[episode.job.condition]) or self.ensemble is not None:
                executor = self._executors.setdefault(episode, ChunkExecutor(latency, self.ensemble))
                actions[at] = executor.advance(chunks[at], self.execute)
        return actions

    def infer(self, rows: list[Observed], noise: np.ndarray | None, seed: int, own: Policy | None = None) -> np.ndarray:
        """Call the policy once, or one episode's ``own``."""
        context, prepare, batch = self._context, self._rollouts.prepare, self._collate(rows)
        uploaded = None if noise is None else context.upload(torch.from_numpy(noise))
        policy = self._policy if own is None else own
        seed_rng(seed, context.device)  # for a sampler that draws noise of its own

        def sample() -> torch.Tensor:
            observation = context.move(batch if prepare is None else prepare(batch))
            inspect, self._inspect = self._inspect, None
            if inspect is not None:
                inspect(observation)
            return policy.sample_chunks(policy.encode(observation), 1, uploaded)

        chunks = check_chunks(context.call(sample), len(rows), 1)[:, 0]
        return chunks.to("cpu", torch.promote_types(chunks.dtype, torch.float32), copy=True).numpy()

    def _infer_own(self, policy: PerEpisode, episode: RunningEpisode, noise: np.ndarray | None) -> np.ndarray:
        seed = derive_seed(self._rollouts.seed, episode.job.scene, len(episode.chunks))
        if episode not in self._policies:
            seed_rng(seed, self._context.device)
            self._policies[episode] = policy.start()
        return self.infer([episode.observed], noise, seed, self._policies[episode])

    def finish(self) -> None:
        """Check once more for state, which may show only after many calls."""
        if self._check:
            self._check.before_call(AT_END, self._latest)

    def _start_asking(self, rows: list[Observed], infer: Infer) -> Callable[[], np.ndarray]:
        """For the check for state: a function that gives these observations to the policy, or to a new one."""
        seed_rng(0, self._context.device)
        policy, shape = self._policy, self._noise_shape
        own = [policy.start()] if isinstance(policy, PerEpisode) else []
        rows = rows[:1] if own else rows

        def ask() -> np.ndarray:
            noise = np.random.default_rng(0).standard_normal((len(rows), 1, *shape), np.float32) if shape else None
            with seeded([policy, own, self._rollouts.prepare], 0):  # it may hold a generator of its own
                return infer(rows, noise, 0, *own)

        return ask

    def _collate(self, rows: Sequence[Observed]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for key, first in rows[0].observation.items():
            values = torch.from_numpy(np.stack([row.observation[key] for row in rows]))
            values = self._context.upload(values, torch.float32 if values.is_floating_point() else None)
            if key.startswith(IMAGE_PREFIX):  # frames travel as bytes, and become floats on the device
                if values.dtype != torch.uint8 or values.ndim < 4 or values.shape[-1] > 4:
                    raise InputError(f"{key} must be (H, W, 3) uint8, got {first.shape} {first.dtype}.")
                values = values.movedim(-1, -3).contiguous().to(torch.float32).div_(255)
            batch[key] = values
        return batch | {"task": [row.start.instruction for row in rows]}

    def _executed(self, chunks: np.ndarray, action_size: int) -> np.ndarray:
        if chunks.ndim != 3 or chunks.shape[2] != action_size or chunks.shape[1] == 0:
            raise InputError(
                f"{self._rollouts.suite.name} takes actions of size {action_size}, so a chunk must have shape "
                f"(H, {action_size}), but the policy gave {tuple(chunks.shape[1:])}."
            )
        if chunks.shape[1] < self.execute:
            if self._rollouts.execute is not None:
                raise InputError(f"execute={self.execute}, but the policy's chunks hold {chunks.shape[1]} actions.")
            self.execute = chunks.shape[1]
        return chunks[:, : self.execute].copy()
