"""Tells whether a checkpoint holds the weights that were scored, from a few values of each parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_VALUES_PER_TENSOR = 64


def sample_weights(module: nn.Module) -> dict[str, Tensor]:
    """A copy of a few values from each parameter, by its name."""
    return {name: _some_values(weight).clone() for name, weight in module.named_parameters()}


def are_equal(sampled: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    """Whether the parameters that both have agree, in the type of ``others``: a module may save in half precision."""
    pairs = ((sampled[name], others[name]) for name in sampled.keys() & others.keys())
    return all(a.shape == b.shape and torch.allclose(b, a.to(b), 0, 0, equal_nan=True) for a, b in pairs)


class ScoredWeights:
    """The module's weights as they stood when its policy was scored at ``step``."""

    def __init__(self, module: nn.Module, step: int) -> None:
        self._module, self._step, self._values, self._are_foreign = module, step, sample_weights(module), False

    def used_by(self, networks: Sequence[nn.Module]) -> "ScoredWeights":
        """Note whether the policy's networks have weights that are neither the module's nor copies of them."""
        used = {id(weight): weight for network in networks for weight in network.parameters()}
        if used and used.keys().isdisjoint(map(id, self._module.parameters())):
            own = {_digest(values) for values in self._values.values()}
            self._are_foreign = any(_digest(_some_values(weight)) not in own for weight in used.values())
        return self

    def are_missing_from(self, checkpoint: dict[str, Any]) -> bool:
        """Whether this is a checkpoint of the scored step whose ``state_dict`` holds other weights."""
        if checkpoint.get("global_step") != self._step:
            return False
        state = checkpoint.get("state_dict", {})
        saved = {name: _some_values(state[name]) for name in self._values if isinstance(state.get(name), Tensor)}
        return self._are_foreign or not are_equal(self._values, saved)


def _digest(values: Tensor) -> tuple[float, ...]:
    return tuple(values.bfloat16().nan_to_num().tolist())  # a copy may be in half precision


def _some_values(weight: Any) -> Tensor:
    local = weight.to_local() if hasattr(weight, "to_local") else weight  # this rank's part of a sharded one
    return local.detach().flatten()[:: max(1, local.numel() // _VALUES_PER_TENSOR)]
