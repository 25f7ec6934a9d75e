"""Shares one evaluation between the processes of ``torch.distributed``'s default group."""

import os
import socket
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

T = TypeVar("T")


class StoppedByPeer(Exception):
    """Ends this rank's work because another rank's failed, whose report follows."""


class LostContact(ConnectionError):
    """Another rank has died, or cannot be reached."""


class OutOfStep(Exception):
    """Holds an error from inside a sharded model. The other ranks may wait there, so none can be told."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's place among those that share an evaluation. The default is a process that works alone.

    Attributes:
        rank, size: as in ``torch.distributed``.
        per_machine: how many of the processes share this machine's cores.
        local_rank: this one's number among those on its machine.

    Example:
        >>> DistributedContext().gather(lambda: "done")
        ['done']
    """

    rank: int = 0
    size: int = 1
    per_machine: int = 1
    local_rank: int = 0

    @classmethod
    def detect(cls) -> "DistributedContext":
        """The default process group, if there is one. Every rank must call this together."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        group = cls(dist.get_rank(), dist.get_world_size())
        # A scheduler may have given each rank cores of its own already.
        place = socket.gethostname(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = group.gather(lambda: place)
        local_rank = [host for host, _ in places[: group.rank]].count(place[0])
        return replace(group, per_machine=places.count(place), local_rank=local_rank)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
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

    @contextmanager
    def rank_zero_buffers(self, networks: Iterable[nn.Module]) -> Iterator[None]:
        """Use rank 0's buffers for a while: batch-norm statistics differ by rank, and a checkpoint gets those."""
        # Not from state_dict(), for which FSDP gathers all weights.
        modules = dict.fromkeys(part for network in networks for part in network.modules()) if self.size > 1 else {}
        with ExitStack() as undo:
            for part in modules:
                if isinstance(part, nn.parallel.DistributedDataParallel):
                    # Its forward pass would wait to do the same, and a rank that has no work never calls it.
                    undo.callback(setattr, part, "require_forward_param_sync", part.require_forward_param_sync)
                    part.require_forward_param_sync = False
                for name, buffer in part.named_buffers(recurse=False):
                    if name not in part._non_persistent_buffers_set:
                        undo.callback(buffer.data.copy_, buffer.clone())
                        dist.broadcast(shared := buffer.clone(memory_format=torch.contiguous_format), src=0)
                        buffer.data.copy_(shared)
            yield

    def _exchange(self, answer: tuple[Any, str | None]) -> list[Any]:
        answers: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(answers, answer)
        except RuntimeError as error:
            raise LostContact(f"Rank {self.rank} has lost contact with another rank ({error}).") from error
        return answers
