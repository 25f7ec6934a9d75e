"""A pool of warm workers that replaces the ones that break."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_vla_eval.sim.simulator import ActionSpace, Reply
from lightning_vla_eval.sim.suite import Suite
from lightning_vla_eval.sim.worker import LocalWorker, ProcessWorker, Request, SimulatorError, Worker

_FAULTS_PER_WORKER = 3


class WorkerPool:
    """Starts each worker when it is first needed, and keeps it until ``close``.

    Args:
        processes: how many to use; with 0, one worker runs in this process.
        timeout: seconds that a started simulator may stay silent.
        first_number: where this pool's workers start in the numbering over all ranks.
    """

    def __init__(self, suite: Suite, processes: int, timeout: float, first_number: int = 0) -> None:
        self.processes, self.size = processes, max(processes, 1)
        self.tasks_per_worker = suite.tasks_per_worker()
        self.action_space: ActionSpace | None = None
        self._suite, self.timeout, self._first_number = suite, timeout, first_number
        self._workers: dict[int, Worker] = {}
        self.has_played = False
        self._faults = self._failed_builds = 0

    @property
    def is_down(self) -> bool:
        """Whether a simulator that once worked can no longer be built. The next evaluation tries again."""
        return self._failed_builds >= _FAULTS_PER_WORKER * self.size

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Enclose an evaluation. Workers that died while idle are dropped first: no episode is to blame for that."""
        self._failed_builds = 0
        for index in [index for index, worker in self._workers.items() if not worker.is_alive()]:
            self._workers.pop(index).close(wait=False)
        try:
            yield
        except BaseException:
            self.close(wait=False)  # replies are still on their way, and nobody will read them
            raise

    def send(self, index: int, request: Request) -> None:
        """Queue a request for the worker with this number, without waiting for it."""
        if index not in self._workers:
            self._workers[index] = (
                ProcessWorker(self._suite, self.timeout, self._first_number + index)
                if self.processes
                else LocalWorker(self._suite)
            )
        self._workers[index].send(request)

    def receive(self, index: int) -> list[Reply] | SimulatorError:
        """A worker's replies, or the fault for which it has been dropped. Raises where no episode can start."""
        worker = self._workers[index]
        try:
            replies = worker.receive()
        except SimulatorError as fault:
            self._workers.pop(index).close(wait=False)
            self.has_played |= worker.has_played
            self._faults += 1
            self._failed_builds = 0 if worker.action_space else self._failed_builds + 1
            if not worker.action_space or self._faults >= _FAULTS_PER_WORKER * self.size:
                self.require_a_start(fault)
            return fault
        self.action_space, self.has_played, self._failed_builds = worker.action_space, True, 0
        return replies

    def require_a_start(self, fault: SimulatorError) -> None:
        """Raise unless some episode has started, ever: such a fault lies in the set-up, and is no accident."""
        if not self.has_played:
            raise SimulatorError(f"The {self._suite.name} environment cannot start.\n{fault}") from fault.__cause__

    def close(self, wait: bool = True) -> None:
        """End the workers: after they have closed their simulators, or without ``wait`` at once."""
        while self._workers:
            self._workers.popitem()[1].close(wait)
