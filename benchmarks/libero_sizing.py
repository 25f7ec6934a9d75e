"""What one worker needs for LIBERO's published protocol, and from that a projection for its 2,000 episodes.

    python -m benchmarks.libero_sizing

Every episode runs to its step limit. The projection runs the real schedule against a clock of measured parts.
"""

import time
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from benchmarks.libero_jobs import worker_gigabytes
from benchmarks.libero_stock import wandering_actions
from lightning_vla_eval import Rollouts
from lightning_vla_eval.evaluation.rollout.scheduler import Scheduler, share
from lightning_vla_eval.sim import Scene, Start
from lightning_vla_eval.sim.pool import WorkerPool
from lightning_vla_eval.sim.simulator import Done, Job, Observed, Reset, Step
from lightning_vla_eval.suites.libero import Libero
from lightning_vla_eval.suites.libero.protocols import SUITES

#: GPUs, and workers for each.
MACHINES = ((1, 4), (1, 8), (1, 16), (8, 2), (8, 4), (8, 8), (8, 14))
POLICY_SECONDS = (0.0, 0.1, 0.4)


@dataclass
class Parts:
    """A worker's seconds to change its task and to play an episode of ``chunks``, and its peak in gigabytes."""

    load: float
    episode: float
    chunks: int
    gigabytes: float


def measure(name):
    suite = Libero(name, [0, 1])
    chunks = wandering_actions(suite.settings.max_steps[name]).reshape(-1, suite.default_execute, 7)
    pool = WorkerPool(suite, 1, suite.default_timeout)

    def timed(*commands):
        start = time.perf_counter()
        for command in commands:
            pool.send(0, {0: command})
            if isinstance(fault := pool.receive(0), Exception):
                raise fault
        return time.perf_counter() - start

    first, second = (Reset(Job(Scene(0, "test", task.name, 0), "in_distribution"), 1) for task in suite.tasks)
    timed(second)
    parts = Parts(timed(first), timed(first, *map(Step, chunks)), len(chunks), worker_gigabytes()[1])
    pool.close()
    return parts


class ClockedPool:
    """Workers that simulate nothing, and only add up the time that it would take."""

    has_played, is_down, tasks_per_worker = True, False, 1

    def __init__(self, size, parts):
        self.size, self.parts, self.now = size, parts, 0.0
        self.busy_until, self.loaded, self.left, self.replies = defaultdict(float), {}, {}, defaultdict(deque)

    def send(self, worker, request):
        clock, replies = max(self.now, self.busy_until[worker]), []
        for env, command in request.items():
            task = command.job.scene.task if isinstance(command, Reset) else self.loaded[worker]
            parts = self.parts[task.rpartition("_")[0]]
            clock += parts.episode / (parts.chunks + 1) + parts.load * (task != self.loaded.get(worker))
            self.loaded[worker] = task
            self.left[worker, env] = parts.chunks if isinstance(command, Reset) else self.left[worker, env] - 1
            replies.append(Observed({}, Start("", "", 0)) if self.left[worker, env] else Done("timeout", 0, 0.0))
        self.busy_until[worker] = clock
        self.replies[worker].append((clock, replies))

    def receive(self, worker):
        ready, replies = self.replies[worker].popleft()
        self.now = max(self.now, ready)
        return replies


def rank_minutes(jobs, workers, call, parts):
    pool = ClockedPool(workers, parts)

    def act(episodes):
        pool.now += call
        return np.zeros(len(episodes))

    list(Scheduler(pool, act, 1, 2 * Libero.default_max_batch).play(jobs))
    return pool.now / 60


def main():
    print("| Task | Changing to it, s | One episode, s | A worker's peak, GB |")
    parts = {}
    for name in SUITES:
        parts[name] = each = measure(name)
        print(f"| `{name}_0` | {each.load:.1f} | {each.episode:.1f} | {each.gigabytes:.1f} |", flush=True)
    jobs = Rollouts(Libero("all"), conditions=[]).jobs()
    print("| GPUs | Workers for each | GB in all |", *(f"Minutes at {1e3 * call:.0f} ms |" for call in POLICY_SECONDS))
    for gpus, workers in MACHINES:
        shares = [share(jobs, rank, gpus, by_task=True) for rank in range(gpus)]
        minutes = [max(rank_minutes(own, workers, call, parts) for own in shares) for call in POLICY_SECONDS]
        memory = gpus * workers * max(each.gigabytes for each in parts.values())
        print(f"| {gpus} | {workers} | {memory:.0f} |", *(f"{each:.0f} |" for each in minutes), flush=True)


if __name__ == "__main__":
    main()
