"""Keeps the scored weights and the saved weights the same, or says that they are not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_vla_eval.callback.patches import Patches
from lightning_vla_eval.evaluation.team import Team
from lightning_vla_eval.policy.checkpoints import OTHER_WEIGHTS_SCORED, warn_if_marked

_VALUES_PER_TENSOR = 64


class ScoredWeights:
    """A few values from each parameter, as they stood when the policy was scored."""

    def __init__(self, module: nn.Module, policy_networks: Sequence[nn.Module], step: int) -> None:
        self._step = step
        self._values = {name: _some_values(weight).clone() for name, weight in module.named_parameters()}
        used = {id(weight): weight for network in policy_networks for weight in network.parameters()}
        self._are_foreign = bool(used) and used.keys().isdisjoint(map(id, module.parameters()))
        if self._are_foreign:  # unless they are copies
            own = {_digest(values) for values in self._values.values()}
            self._are_foreign = any(_digest(_some_values(weight)) not in own for weight in used.values())

    def mark_if_missing_from(self, checkpoint: dict[str, Any]) -> bool:
        """Mark a checkpoint of the scored step whose ``state_dict`` holds other weights."""
        if checkpoint.get("global_step") != self._step:
            return False
        if not self._are_foreign and self._are_in(checkpoint.get("state_dict", {})):
            return False
        checkpoint[OTHER_WEIGHTS_SCORED] = True
        return True

    def _are_in(self, state: Mapping[str, Any]) -> bool:
        for name, scored in self._values.items():
            if isinstance(saved := state.get(name), Tensor):
                values = _some_values(saved)
                # In the saved type, as a module may save in half precision.
                if values.shape != scored.shape or not torch.allclose(values, scored.to(values), 0, 0, equal_nan=True):
                    return False
        return True


def watch_saves(trainer: Trainer, scored: Callable[[], ScoredWeights | None], patches: Patches) -> None:
    """Mark checkpoints that lack the scored weights. Only the strategy sees one after every hook has had its say."""
    save, has_warned = trainer.strategy.save_checkpoint, False

    def save_with_mark(checkpoint: dict[str, Any], filepath: Any, *arguments: Any, **options: Any) -> None:
        nonlocal has_warned
        weights = scored() if trainer.is_global_zero else None
        is_marked = weights is not None and weights.mark_if_missing_from(checkpoint)
        save(checkpoint, filepath, *arguments, **options)
        if is_marked and not has_warned:
            has_warned = True
            warn_if_marked(checkpoint, filepath)

    patches.set(trainer.strategy, "save_checkpoint", save_with_mark)


def _digest(values: Tensor) -> tuple[float, ...]:
    return tuple(values.bfloat16().nan_to_num().tolist())  # a copy may be in half precision


def _some_values(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // _VALUES_PER_TENSOR)]


@contextmanager
def buffers_of_rank_zero(module: nn.Module, team: Team) -> Iterator[None]:
    """Each rank has batch-norm statistics of its own, and the checkpoint gets those of rank 0."""
    if team.size == 1:
        yield
        return
    buffers = [
        buffer
        for part in module.modules()  # not from state_dict(), for which FSDP gathers all weights
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    ]
    buffers = list({id(buffer): buffer for buffer in buffers}.values())
    own = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        shared = buffer.clone(memory_format=torch.contiguous_format)
        dist.broadcast(shared, src=0)
        buffer.data.copy_(shared)
    try:
        yield
    finally:
        for buffer, values in zip(buffers, own, strict=True):
            buffer.data.copy_(values)
