"""Calls the policy on a batch of simulator observations."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_vla_eval.evaluation.isolation import derive_seed, seed_generators
from lightning_vla_eval.evaluation.padding import Padding
from lightning_vla_eval.evaluation.placement import Placement
from lightning_vla_eval.evaluation.rollouts import Rollouts
from lightning_vla_eval.evaluation.schedule import Play
from lightning_vla_eval.policy.protocol import Policy, check_chunks
from lightning_vla_eval.sim.environment import IMAGE_PREFIX, Observation
from lightning_vla_eval.sim.messages import ActionSpace


class Row(NamedTuple):
    """What the policy gets of one episode."""

    observation: Observation
    instruction: str
    noise: np.ndarray | None


#: From rows and a seed for the global generators to each row's chunk.
Infer = Callable[[list[Row], int], np.ndarray]


class Actor:
    """One policy during one evaluation.

    Args:
        inspect: is shown each batch as the policy is about to get it.
    """

    def __init__(
        self,
        policy: Policy,
        rollouts: Rollouts,
        placement: Placement,
        inspect: Callable[[Any], None] | None = None,
        padding: Padding | None = None,
    ) -> None:
        self.history = policy.history
        #: How many actions of a chunk run. The suite's default shrinks to fit a shorter chunk.
        self.execute = rollouts.execute or rollouts.suite.default_execute
        self._policy, self._rollouts, self._placement, self._inspect = policy, rollouts, placement, inspect
        self._noise_shape = getattr(policy, "noise_shape", None)
        # A sampler that draws its own noise depends on its batch anyway.
        self._padding = None if self._noise_shape is None else padding
        self._calls = 0

    def act(self, plays: Sequence[Play], space: ActionSpace, infer: Infer | None = None) -> np.ndarray:
        """The next ``(B, execute, A)`` actions of these episodes. ``infer`` stands in for the method."""
        rows = [Row(play.observation, play.start.instruction, self._noise(play)) for play in plays]
        seed = derive_seed(self._rollouts.seed, plays[0].job.scene, self._calls)
        self._calls += 1

        def call(rows: list[Row]) -> np.ndarray:
            return (infer or self.infer)(rows, seed)

        chunks = self._padding(call, rows, [play.seat for play in plays]) if self._padding else call(rows)
        return self._executed(chunks, len(space.low))

    def infer(self, rows: list[Row], seed: int) -> np.ndarray:
        """One call of the policy."""
        placement, prepare, batch = self._placement, self._rollouts.prepare, self._collate(rows)
        noise = None if self._noise_shape is None else self._upload([row.noise for row in rows])
        seed_generators(seed, placement.device)  # for a sampler that draws noise of its own

        def sample() -> torch.Tensor:
            observation = placement.move(batch if prepare is None else prepare(batch))
            if self._inspect is not None:
                self._inspect(observation)
            return self._policy.sample_chunks(self._policy.encode(observation), 1, noise)

        chunks = check_chunks(placement.call(sample), len(rows), 1)[:, 0]
        return chunks.to("cpu", torch.promote_types(chunks.dtype, torch.float32), copy=True).numpy()

    def _collate(self, rows: Sequence[Row]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for key, first in rows[0].observation.items():
            values = self._upload([row.observation[key] for row in rows])  # frames travel as bytes
            if key.startswith(IMAGE_PREFIX):
                if values.dtype != torch.uint8 or values.ndim < 4 or values.shape[-1] > 4:
                    raise ValueError(f"{key} must be (H, W, 3) uint8, got {first.shape} {first.dtype}.")
                values = values.movedim(-1, -3).contiguous().to(torch.float32).div_(255)
            batch[key] = values
        return batch | {"task": [row.instruction for row in rows]}

    def _upload(self, arrays: list[Any]) -> torch.Tensor:
        values = torch.from_numpy(np.stack(arrays))
        return self._placement.upload(values, torch.float32 if values.is_floating_point() else None)

    def _noise(self, play: Play) -> np.ndarray | None:
        return None if self._noise_shape is None else play.noise.standard_normal((1, *self._noise_shape), np.float32)

    def _executed(self, chunks: np.ndarray, action_size: int) -> np.ndarray:
        if chunks.ndim != 3 or chunks.shape[2] != action_size or chunks.shape[1] == 0:
            raise ValueError(
                f"{self._rollouts.suite.name} takes actions of size {action_size}, so a chunk must have shape "
                f"(H, {action_size}), but the policy gave {tuple(chunks.shape[1:])}."
            )
        if chunks.shape[1] < self.execute:
            if self._rollouts.execute is not None:
                raise ValueError(f"execute={self.execute}, but the policy's chunks hold {chunks.shape[1]} actions.")
            self.execute = chunks.shape[1]
        return chunks[:, : self.execute].copy()


def warn_if_out_of_range(actions: np.ndarray, space: ActionSpace) -> bool:
    """Warn where many values of some dimension lie over twice its whole range outside it, as in another unit."""
    margin = 2 * (space.high - space.low)
    is_far = np.isfinite(actions) & ((actions < space.low - margin) | (actions > space.high + margin))
    far = is_far.reshape(-1, len(margin)).mean(axis=0)
    if far.max() < 0.25:
        return False
    worst = int(far.argmax())
    values = actions[..., worst]
    warnings.warn(
        f"The policy's actions lie far outside the environment's range: dimension {worst} should be in "
        f"[{space.low[worst]:g}, {space.high[worst]:g}], and came in [{np.nanmin(values):.3g}, "
        f"{np.nanmax(values):.3g}]. Are they still in the model's space, or in another unit?",
        stacklevel=2,
    )
    return True
