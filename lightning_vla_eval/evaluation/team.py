"""The processes that share one evaluation."""

import os
import socket
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch.distributed as dist

T = TypeVar("T")


class StoppedByPeer(Exception):
    """Work that ended because another rank's failed, whose report follows."""


class LostContact(ConnectionError):
    """Another rank has died, or cannot be reached."""


class OutOfStep(Exception):
    """Holds an error from inside a sharded model. The other ranks may wait there, so none can be told."""


@dataclass(frozen=True)
class Team:
    """This process's place in ``torch.distributed``'s default group. The default is a team of one.

    Attributes:
        per_machine: how many of the processes share this machine's cores.
        local_rank: this one's number among those on its machine.
    """

    rank: int = 0
    size: int = 1
    per_machine: int = 1
    local_rank: int = 0

    @classmethod
    def joined(cls) -> "Team":
        """The default group, which every rank must ask for together."""
        team = cls(dist.get_rank(), dist.get_world_size())
        # A scheduler may have given each rank cores of its own already.
        place = socket.gethostname(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = team.gather(lambda: place)
        local_rank = [host for host, _ in places[: team.rank]].count(place[0])
        return replace(team, per_machine=places.count(place), local_rank=local_rank)

    def lead(self, work: Callable[[], T]) -> T:
        """Run ``work`` on rank 0 alone, and give every rank its result or its failure."""
        return cast(T, self.gather(lambda: None if self.rank else work())[0])

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run ``work`` on every rank and return all the results. If it raises on one rank, every rank raises."""
        if self.size == 1:
            return [work()]
        result: Any = None
        try:
            result = work()
        except StoppedByPeer:
            pass
        except OutOfStep as holder:
            raise holder.args[0] from holder.args[0].__cause__
        except Exception:
            self._exchange((None, traceback.format_exc()))
            raise
        answers = self._exchange((result, None))
        for rank, (_, report) in enumerate(answers):
            if report:
                raise RuntimeError(f"The evaluation failed on rank {rank}:\n{report}")
        return [result for result, _ in answers]

    def _exchange(self, answer: tuple[Any, str | None]) -> list[Any]:
        answers: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(answers, answer)
        except RuntimeError as error:
            raise LostContact(f"Rank {self.rank} has lost contact with another rank ({error}).") from error
        return answers


ALONE = Team()
