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

#: About how many chunks a worker simulates in the time that it takes to load a heavy task.
_CHUNKS_PER_LOAD = 16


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
    """Simulator number ``env`` of worker number ``worker``, its batch, and the task that it has loaded."""

    worker: int
    env: int
    batch: int
    task: str
    episode: RunningEpisode | None = None


def share(jobs: Sequence[Job], rank: int, size: int, by_task: bool = False) -> list[Job]:
    """One rank's jobs: an even part of every task and condition, so that long and short episodes spread evenly.

    With ``by_task`` it is as many jobs from as few tasks as can be.
    """
    if by_task:
        tasks = list(_by_task(jobs).values())
        # Tasks are dealt in turn, as neighbours tend to be equally long.
        lined_up = [job for first in range(size) for task in tasks[first::size] for job in task]
        return lined_up[-(-rank * len(jobs) // size) : -(-(rank + 1) * len(jobs) // size)]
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
        pool = self.pool
        if pool.tasks_per_worker and simulators > pool.size:
            simulators -= simulators % pool.size  # or every turn would wait for the workers that hold one more
        count = min(simulators, len(jobs))
        slots = [
            _Slot(n % pool.size, n // pool.size, 2 * n // count, jobs[n * len(jobs) // count].scene.task)
            for n in range(count)
        ]
        queue = _HeavyQueue(jobs, slots, pool.tasks_per_worker) if pool.tasks_per_worker else _JobQueue(jobs)
        while queue or any(slot.episode for slot in slots):
            away = queue.next_round()
            for number in (0, 1):
                batch = [slot for slot in slots if slot.batch == number and slot.worker not in away]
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
                    elif queue and (job := queue.take(slot)):
                        if pool.is_down:
                            yield RunningEpisode(job), SimulatorError("The simulator can no longer be started.")
                        else:
                            slot.episode = RunningEpisode(job)
                            requests[slot.worker][slot.env] = Reset(job, self.history)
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
        self._by_task = _by_task(jobs)

    def __bool__(self) -> bool:
        return bool(self._by_task)

    def skip_ahead(self) -> None:
        """Go on from far away in each task's jobs. Steps of the golden ratio do not come back to one place."""
        for jobs in self._by_task.values():
            jobs.rotate(-round(0.382 * len(jobs)))

    def next_round(self) -> set[int]:
        """Begin a turn of both batches, and give the workers that sit it out."""
        return set()

    def take(self, slot: _Slot) -> Job | None:
        """The next job for a free slot, or None where it must wait. The queue must not be empty."""
        if slot.task not in self._by_task:
            slot.task = self._fullest()
        return self._pop(slot.task)

    def _fullest(self) -> str:
        return max(self._by_task, key=lambda task: len(self._by_task[task]))

    def _pop(self, task: str) -> Job:
        job = self._by_task[task].popleft()
        if not self._by_task[task]:
            del self._by_task[task]
        return job


class _HeavyQueue(_JobQueue):
    """Hands out jobs to workers whose slots share their loaded tasks, and that play at most ``limit`` at a time.

    A worker goes through its own share of the tasks, and then helps with the one that has most left.
    """

    def __init__(self, jobs: Sequence[Job], slots: Sequence[_Slot], limit: int) -> None:
        super().__init__(jobs)
        workers = len({slot.worker for slot in slots})
        self._limit = limit
        self._slots = [[slot for slot in slots if slot.worker == worker] for worker in range(workers)]
        self._own = [list(_by_task(share(jobs, worker, workers, by_task=True))) for worker in range(workers)]
        self._present = [tasks[0] for tasks in self._own]
        self._rounds_away = [0] * workers

    def next_round(self) -> set[int]:
        away = {worker for worker, rounds in enumerate(self._rounds_away) if rounds}
        for worker in away:
            self._rounds_away[worker] -= 1
        return away

    def take(self, slot: _Slot) -> Job | None:
        worker, slots = slot.worker, self._slots[slot.worker]
        running = [(each.batch, each.episode.job.scene.task) for each in slots if each.episode]
        if self._present[worker] not in self._by_task:
            if len({task for _, task in running}) >= self._limit:
                return None
            self._present[worker] = next((task for task in self._own[worker] if task in self._by_task), self._fullest())
            # Nobody waits for the load. How long it really takes must not count, or batches would not repeat.
            self._rounds_away[worker] = -(-_CHUNKS_PER_LOAD // len(slots))
        task = self._present[worker]
        # A task's last jobs are split between the batches, so that the policy and the worker both stay busy.
        lead = sum(1 if batch == slot.batch else -1 for batch, _ in running)
        return self._pop(task) if lead < len(self._by_task[task]) else None


def _by_task(jobs: Sequence[Job]) -> dict[str, deque[Job]]:
    tasks: dict[str, deque[Job]] = {}
    for job in jobs:
        tasks.setdefault(job.scene.task, deque()).append(job)
    return tasks
