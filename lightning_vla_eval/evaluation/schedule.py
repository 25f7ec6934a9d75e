"""Who plays which episode. Every choice here follows from the job list alone, never from arrival times."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from lightning_vla_eval.evaluation.isolation import derive_seed
from lightning_vla_eval.sim import Observation, Start
from lightning_vla_eval.sim.messages import Job

_NOT_STARTED = Start("", "", 0)


@dataclass
class Play:
    """An episode under way. Its noise and actions end with it, so nothing leaks into the slot's next one."""

    job: Job
    start: Start = _NOT_STARTED
    observation: Observation = field(default_factory=dict)
    chunks: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        # One draw for each chunk, so the noise follows from the scene and the chunk's number.
        self.noise = self.job.scene.rng("policy noise")
        self.seat = derive_seed(self.job.scene.task) + self.job.scene.episode


@dataclass
class Slot:
    """Environment number ``env`` of worker number ``worker``, and the task that it has loaded."""

    worker: int
    env: int
    task: str | None = None
    play: Play | None = None


def two_lanes(slots: Sequence[Slot], max_batch: int) -> list[Sequence[Slot]]:
    """Split the slots into batches that take turns: one is simulated while the policy works on the other."""
    half = min(max_batch, (len(slots) + 1) // 2)
    return [slots[:half], slots[half:]]


class JobQueue:
    """Hands out jobs so that a slot stays with its task for as long as it can: loading one may take seconds."""

    def __init__(self, jobs: Sequence[Job], slots: Sequence[Slot]) -> None:
        self._by_task: dict[str | None, deque[Job]] = {}
        for job in jobs:
            self._by_task.setdefault(job.scene.task, deque()).append(job)
        for index, slot in enumerate(slots):
            slot.task = jobs[index * len(jobs) // len(slots)].scene.task if jobs else None

    def __bool__(self) -> bool:
        return bool(self._by_task)

    def skip_ahead(self) -> None:
        """Go on from far away in each task's jobs. Steps of the golden ratio do not come back to one place."""
        for jobs in self._by_task.values():
            jobs.rotate(-round(0.382 * len(jobs)))

    def take(self, slot: Slot) -> Job:
        if slot.task not in self._by_task:
            slot.task = max(self._by_task, key=lambda task: len(self._by_task[task]))
        job = self._by_task[slot.task].popleft()
        if not self._by_task[slot.task]:
            del self._by_task[slot.task]
        return job


def share(jobs: Sequence[Job], rank: int, size: int) -> list[Job]:
    """One rank's jobs: an even part of every task and condition, so that long and short episodes spread evenly."""
    rng = np.random.default_rng(0)
    dealt: list[Job] = []
    for _, group in groupby(jobs, key=lambda job: (job.scene.task, job.condition)):
        cell = list(group)
        # Shuffled, as a plain stride could fall in step with a pattern in the scenes.
        dealt += [cell[index] for index in rng.permutation(len(cell))] if size > 1 else cell
    return dealt[rank::size]
