"""Decides which simulator plays which episode, and which episodes share a batch.

Every choice follows from the list of jobs alone, never from arrival times, so that outcomes repeat.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from lightning_vla_eval.sim import Start
from lightning_vla_eval.sim.pool import WorkerPool
from lightning_vla_eval.sim.simulator import Done, Job, Observed, Reset, Step
from lightning_vla_eval.sim.worker import Request, SimulatorError


class RunningEpisode:
    """An episode under way, with its latest observation, its noise and the chunks of actions that it has run."""

    def __init__(self, job: Job) -> None:
        self.job, self.observed = job, Observed({}, Start("", "", 0))
        self.chunks: list[np.ndarray] = []
        # One draw for each chunk, so the noise follows from the scene and the chunk's number.
        self.noise = job.scene.rng("policy noise")


#: An episode that is over, by its own end or by its worker's.
Finished = tuple[RunningEpisode, Done | SimulatorError]


@dataclass
class _Slot:
    """Simulator number ``env`` of worker number ``worker``, and the task that it has loaded."""

    worker: int
    env: int
    task: str
    episode: RunningEpisode | None = None


def share(jobs: Sequence[Job], rank: int, size: int) -> list[Job]:
    """One rank's jobs: an even part of every task and condition, so that long and short episodes spread evenly."""
    rng = np.random.default_rng(0)
    dealt: list[Job] = []
    for _, group in groupby(jobs, key=lambda job: (job.scene.task, job.condition)):
        cell = list(group)
        # Shuffled, as a plain stride could fall in step with a pattern in the scenes.
        dealt += [cell[index] for index in rng.permutation(len(cell))] if size > 1 else cell
    return dealt[rank::size]


@dataclass
class Scheduler:
    """Plays jobs with double buffering: the workers simulate one batch of episodes while the policy works on the other.

    Attributes:
        act: gives the next actions of a batch of episodes.
        history: how many control steps an observation holds.
        simulators: the most episodes that run at a time, which is at most two full batches.
    """

    pool: WorkerPool
    act: Callable[[list[RunningEpisode]], np.ndarray]
    history: int
    simulators: int

    def play(self, jobs: Sequence[Job], max_chunks: int | None = None) -> Iterator[Finished]:
        """Yield each episode's result. After a crash, retry the worker's episodes one at a time to find the cause.

        With ``max_chunks``, an episode is left without a result once it has been given that many.
        """
        crashed, fault = [], None
        for episode, end in self._play_once(jobs, self.simulators, max_chunks):
            if isinstance(end, SimulatorError):
                crashed.append(episode.job)
            else:
                yield episode, end
        for episode, end in self._play_once(crashed, min(self.pool.size, self.simulators), max_chunks):
            fault = end if isinstance(end, SimulatorError) else fault
            yield episode, end
        if fault is not None:
            self.pool.require_a_start(fault)

    def _play_once(self, jobs: Sequence[Job], simulators: int, max_chunks: int | None) -> Iterator[Finished]:
        pool, queue, count = self.pool, _JobQueue(jobs), min(simulators, len(jobs))
        slots = [_Slot(n % pool.size, n // pool.size, jobs[n * len(jobs) // count].scene.task) for n in range(count)]
        while queue or any(slot.episode for slot in slots):
            for batch in (slots[: (count + 1) // 2], slots[(count + 1) // 2 :]):
                finished = list(self._collect(batch, slots))
                if finished and not pool.has_played:
                    queue.skip_ahead()  # to tell a few broken episodes from a broken set-up
                yield from finished
                for slot in batch:
                    if slot.episode and len(slot.episode.chunks) == max_chunks:
                        slot.episode = None
                due = [slot.episode for slot in batch if slot.episode]
                chunks = iter(self.act(due) if due else ())
                requests: dict[int, Request] = defaultdict(dict)
                for slot in batch:
                    if slot.episode:
                        slot.episode.chunks.append(next(chunks))
                        requests[slot.worker][slot.env] = Step(slot.episode.chunks[-1])
                    elif queue and pool.is_down:
                        yield (
                            RunningEpisode(queue.take(slot)),
                            SimulatorError("The simulator can no longer be started."),
                        )
                    elif queue:
                        slot.episode = RunningEpisode(queue.take(slot))
                        requests[slot.worker][slot.env] = Reset(slot.episode.job, self.history)
                for worker, request in requests.items():
                    pool.send(worker, request)

    def _collect(self, batch: Sequence[_Slot], slots: Sequence[_Slot]) -> Iterator[Finished]:
        """Wait for the batch's replies, and free the slots whose episodes are over."""
        waiting: dict[int, list[tuple[_Slot, RunningEpisode]]] = defaultdict(list)
        for slot in batch:
            if slot.episode:
                waiting[slot.worker].append((slot, slot.episode))
        for worker, held in waiting.items():
            replies = self.pool.receive(worker)
            if isinstance(replies, SimulatorError):
                for slot in slots:
                    if slot.worker == worker and slot.episode:
                        yield slot.episode, replies
                        slot.episode = None
                continue
            for (slot, episode), reply in zip(held, replies, strict=True):
                if isinstance(reply, Observed):
                    episode.observed = reply
                elif isinstance(reply, Done):
                    slot.episode = None
                    yield episode, reply


class _JobQueue:
    """Hands out jobs so that a slot stays with its task for as long as it can: loading one may take seconds."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._by_task: dict[str, deque[Job]] = {}
        for job in jobs:
            self._by_task.setdefault(job.scene.task, deque()).append(job)

    def __bool__(self) -> bool:
        return bool(self._by_task)

    def skip_ahead(self) -> None:
        """Go on from far away in each task's jobs. Steps of the golden ratio do not come back to one place."""
        for jobs in self._by_task.values():
            jobs.rotate(-round(0.382 * len(jobs)))

    def take(self, slot: _Slot) -> Job:
        if slot.task not in self._by_task:
            slot.task = max(self._by_task, key=lambda task: len(self._by_task[task]))
        job = self._by_task[slot.task].popleft()
        if not self._by_task[slot.task]:
            del self._by_task[slot.task]
        return job
