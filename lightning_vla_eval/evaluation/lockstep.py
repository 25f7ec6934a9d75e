"""Has every rank call a sharded model equally often: each call gathers weights from all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from lightning_vla_eval.evaluation.placement import Placement
from lightning_vla_eval.evaluation.team import OutOfStep, StoppedByPeer, Team
from lightning_vla_eval.policy.batches import map_tensors

T = TypeVar("T")


@contextmanager
def in_step(model_call: Callable[..., T], team: Team, placement: Placement) -> Iterator[Callable[..., T]]:
    """Gives the function to use in place of ``model_call``. Every rank must enter it, inside ``team.gather``.

    A rank that has run out of work repeats its first call, and drops the result, until all have.
    """
    if not placement.is_sharded or team.size == 1:
        yield model_call
        return
    turns = _Turns(model_call, team, placement.device)
    try:
        yield turns.work
    except (OutOfStep, StoppedByPeer):
        raise
    except Exception:
        turns.agree(has_work=False, has_failed=True)
        raise
    turns.accompany()


class _Turns(Generic[T]):
    def __init__(self, model_call: Callable[..., T], team: Team, device: torch.device) -> None:
        self._model_call, self._team, self._device = model_call, team, device
        self._spare: Any = None

    def work(self, *arguments: Any) -> T:
        if self._spare is None:
            self._spare = map_tensors(torch.clone, arguments)
        self.agree(has_work=True)
        return self._call(arguments)

    def accompany(self) -> None:
        while self.agree(has_work=False):
            self._call(map_tensors(torch.clone, self._spare))

    def agree(self, has_work: bool, has_failed: bool = False) -> bool:
        """Whether any rank has work. One that has never had any borrows another's arguments."""
        flags = torch.tensor([has_work * (self._team.rank + 1), self._spare is None, has_failed], device=self._device)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        last_working, is_spare_wanted, any_failed = flags.tolist()
        if any_failed and not has_failed:
            raise StoppedByPeer
        if last_working and is_spare_wanted and not any_failed:
            lent = [map_tensors(torch.Tensor.cpu, self._spare)]
            dist.broadcast_object_list(lent, src=last_working - 1)
            self._spare = self._spare or map_tensors(lambda value: value.to(self._device), lent[0])
        return bool(last_working)

    def _call(self, arguments: tuple[Any, ...]) -> T:
        try:
            return self._model_call(*arguments)
        except Exception as error:
            raise OutOfStep(error) from None
