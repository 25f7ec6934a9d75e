"""Calls the policy on a batch of simulator observations, and cuts its chunks to the actions that run."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval._rng import derive_seed
from lightning_vla_eval.evaluation.inference import InferenceContext, seed_rng
from lightning_vla_eval.evaluation.rollout.scheduler import RunningEpisode
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.policy.protocol import Policy, check_chunks
from lightning_vla_eval.sim.simulator import ActionSpace, Observed
from lightning_vla_eval.sim.suite import IMAGE_PREFIX


class Actor:
    """Drives one policy during one evaluation.

    Args:
        inspect: is shown the first batch as the policy is about to get it.

    Attributes:
        execute: how many actions of a chunk run. The suite's default shrinks to fit a shorter chunk.
    """

    def __init__(
        self,
        policy: Policy,
        rollouts: Rollouts,
        context: InferenceContext,
        inspect: Callable[[Any], None] | None = None,
    ) -> None:
        self.history, self.execute = policy.history, rollouts.execute or rollouts.suite.default_execute
        self._policy, self._rollouts, self._context, self._inspect = policy, rollouts, context, inspect
        self._noise_shape, self._calls = getattr(policy, "noise_shape", None), 0

    def act(
        self, episodes: Sequence[RunningEpisode], space: ActionSpace, infer: Callable[..., np.ndarray] | None = None
    ) -> np.ndarray:
        """The next ``(B, execute, A)`` actions of these episodes. A sharded model passes its own ``infer``."""
        shape, seed = self._noise_shape, derive_seed(self._rollouts.seed, episodes[0].job.scene, self._calls)
        noise = (
            None
            if shape is None
            else np.stack([each.noise.standard_normal((1, *shape), np.float32) for each in episodes])
        )
        self._calls += 1
        return self._executed((infer or self.infer)([each.observed for each in episodes], noise, seed), len(space.low))

    def infer(self, rows: list[Observed], noise: np.ndarray | None, seed: int) -> np.ndarray:
        """Call the policy once."""
        context, prepare, batch = self._context, self._rollouts.prepare, self._collate(rows)
        uploaded = None if noise is None else context.upload(torch.from_numpy(noise))
        seed_rng(seed, context.device)  # for a sampler that draws noise of its own

        def sample() -> torch.Tensor:
            observation = context.move(batch if prepare is None else prepare(batch))
            inspect, self._inspect = self._inspect, None
            if inspect is not None:
                inspect(observation)
            return self._policy.sample_chunks(self._policy.encode(observation), 1, uploaded)

        chunks = check_chunks(context.call(sample), len(rows), 1)[:, 0]
        return chunks.to("cpu", torch.promote_types(chunks.dtype, torch.float32), copy=True).numpy()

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
