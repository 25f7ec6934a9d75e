"""Tells whether the scored weights are the trained and the saved ones, from a few values of each parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_vla_eval.evaluation import Result
from lightning_vla_eval.evaluation.checks.samples import are_tied
from lightning_vla_eval.policy.weights import StaleCopies, are_equal, lags_behind, sample_weights, some_values

_Chunks = Mapping[str, tuple[np.ndarray, np.ndarray]]
STALE = (
    "Training has changed the module's weights, but the policy has not changed with them. It may be built on a copy "
    "that is never updated, or on an average that has hardly started."
)


class ScoredWeights:
    """The module's weights as they stood when its policy was scored at ``step``."""

    def __init__(self, module: nn.Module, step: int) -> None:
        self._module, self._step, self._values, self._are_foreign = module, step, sample_weights(module), False

    def used_by(self, networks: Sequence[nn.Module]) -> "ScoredWeights":
        """Note whether the policy's networks have weights that are neither the module's nor copies of them."""
        used = {id(weight): weight for network in networks for weight in network.parameters()}
        if used and used.keys().isdisjoint(map(id, self._module.parameters())):
            own = {_digest(values) for values in self._values.values()}
            self._are_foreign = any(_digest(some_values(weight)) not in own for weight in used.values())
        return self

    def are_missing_from(self, checkpoint: dict[str, Any]) -> bool:
        """Whether this is a checkpoint of the scored step whose ``state_dict`` holds other weights."""
        if checkpoint.get("global_step") != self._step:
            return False
        state = checkpoint.get("state_dict", {})
        saved = {name: some_values(state[name]) for name in self._values if isinstance(state.get(name), Tensor)}
        return self._are_foreign or not are_equal(self._values, saved)


class TrainingProgress:
    """Finds a policy that stays as it was while its module is trained. Build it before the first step.

    Attributes:
        copies: finds the stale copies among the module's own layers.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, self._has_trained, self.copies = module, False, StaleCopies(module)
        self._start = self._trained = sample_weights(module)
        self._scores: Mapping[str, float] = {}

    def note_weights(self) -> None:
        """Note the weights that the optimizer has made, before any average is swapped in."""
        before, self._trained = self._trained, sample_weights(self._module)
        self._has_trained = not are_equal(before, self._trained)

    def is_stale(
        self, used: Mapping[str, Tensor], earlier: Mapping[str, Tensor], chunks: _Chunks, result: Result
    ) -> bool:
        """Whether the module has changed since the last evaluation, and the policy has not.

        Args:
            used, earlier: the weights of the policy's networks, now and at the last evaluation or check.
            chunks: what the policy sampled before the first step.
        """
        scores, self._scores = self._scores, result.scores
        if not (self._has_trained and used):  # a scripted policy has no weights
            return False
        is_as_at_start = bool(chunks) and all(
            key in result.sampled_chunks
            and np.isfinite(samples).any()
            and np.array_equal(samples, result.sampled_chunks[key][0], equal_nan=True)
            for key, (samples, _) in chunks.items()
        )
        swapped_in = sample_weights(self._module).values()
        return (
            is_as_at_start
            or are_tied(scores, result.scores)
            or (bool(earlier) and are_equal(earlier, used))
            or lags_behind(self._start.values(), swapped_in, self._trained.values())
        )


def _digest(values: Tensor) -> tuple[float, ...]:
    return tuple(values.bfloat16().nan_to_num().tolist())  # a copy may be in half precision
