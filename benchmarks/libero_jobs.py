"""Whole LIBERO jobs on ``libero_object``, with the workers' start and the loads included.

    python -m benchmarks.libero_jobs batches [--tasks 10] [--episodes 20]
    python -m benchmarks.libero_jobs again [--tasks 10] [--episodes 5] [--cameras '[]']
    python -m benchmarks.libero_jobs stock [--tasks 10] [--episodes 5]
    python -m benchmarks.libero_jobs memory [--episodes 16] [--tasks 2]

The policy wanders and solves nothing, so every episode runs to its step limit. To time ``batches`` at another
commit, copy this file into a checkout of it.
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
import torch
from jsonargparse import CLI

from benchmarks.libero_stock import StockLoop, wandering_actions
from lightning_vla_eval import Rollouts, SamplerPolicy
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.sim import Environment, Scene
from lightning_vla_eval.suites.gl import choose_display
from lightning_vla_eval.suites.libero import Libero
from lightning_vla_eval.suites.libero.conditions import CAMERAS

SUITE, STEPS, CHUNK = "libero_object", 280, 5
ACTIONS = wandering_actions(STEPS)


class Wandering(Libero):
    """Tells the policy each episode's step, so that it plays the stock loop's actions in batches of any make-up."""

    def make_env(self) -> Environment:
        return _Counting(super().make_env())


class _Counting(Environment):
    def __init__(self, env: Environment) -> None:
        self.env, self.action_low, self.action_high = env, env.action_low, env.action_high

    def reset(self, scene, condition):
        self.steps = 0
        return self.env.reset(scene, condition)

    def step(self, action):
        self.steps += 1
        return self.env.step(action)

    def observe(self):
        return self.env.observe() | {"observation.step": np.array([self.steps])}

    def close(self):
        self.env.close()


class TimedLoads(Wandering):
    """Its workers write the seconds of each load to the file ``log``."""

    log: Path

    def make_env(self) -> Environment:
        from lightning_vla_eval.suites.libero.stage import Stage

        def timed(stage, name, load=Stage._load):
            start = time.perf_counter()
            load(stage, name)
            with self.log.open("a") as file:
                print(time.perf_counter() - start, file=file)

        if Stage._load.__name__ != timed.__name__:
            Stage._load = timed
        return super().make_env()


class StandIn:
    """A policy that sleeps for each call and for each row, as one on a GPU leaves the cores free."""

    def __init__(self, call: float = 0.0, row: float = 0.0) -> None:
        self.call, self.row, self.sizes = call, row, Counter()

    def __call__(self, observation: dict[str, torch.Tensor]) -> torch.Tensor:
        steps = observation["observation.step"].long().numpy()
        self.sizes[len(steps)] += 1
        time.sleep(self.call + self.row * len(steps))
        return torch.from_numpy(ACTIONS[steps + np.arange(CHUNK)])


def timed_run(runner: RolloutRunner, policy: StandIn) -> float:
    start = time.perf_counter()
    episodes = runner.run(SamplerPolicy(policy)).episodes
    if any(episode.steps != STEPS for episode in episodes):
        raise RuntimeError("An episode ended early.")
    return time.perf_counter() - start


def batches(tasks: int = 10, episodes: int = 20, workers: int = 2, call: float = 0.08, row: float = 0.006) -> None:
    """A slow policy without cameras, against the least time that the policy and the simulators each need."""
    rollouts = Rollouts(Wandering(SUITE, range(tasks), cameras=()), episodes=episodes, conditions=[], workers=workers)
    with RolloutRunner(rollouts) as runner:
        seconds = timed_run(runner, policy := StandIn(call, row))
        simulators = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children()) / workers
    rows, calls = sum(size * count for size, count in policy.sizes.items()), policy.sizes.total()
    floor = rows * (row + call / rollouts.suite.default_max_batch)
    print(f"{tasks} x {episodes}: {seconds:.1f} s, {calls} calls of {rows / calls:.1f} rows")
    print(f"Floors: the policy's {floor:.1f} s at full batches, the simulators' {simulators:.1f} CPU-s a worker")
    print(f"{seconds / max(floor, simulators):.2f}x the slower")


def again(tasks: int = 10, episodes: int = 5, workers: int = 2, cameras: Sequence[str] = tuple(CAMERAS)) -> None:
    """Two evaluations with an instant policy, and the share of the workers' time that each spends loading."""
    suite = TimedLoads(SUITE, range(tasks), cameras=cameras)
    rollouts = Rollouts(suite, episodes=episodes, conditions=[], workers=workers)
    with tempfile.TemporaryDirectory() as folder, RolloutRunner(rollouts) as runner:
        suite.log = Path(folder) / "loads"
        for name in ("First", "Second"):
            suite.log.write_text("")
            seconds = timed_run(runner, StandIn())
            loads = [float(line) for line in suite.log.read_text().split()]
            share = sum(loads) / workers / seconds
            print(f"{name} {tasks} x {episodes}: {seconds:.1f} s, {len(loads)} loads, {share:.1%} loading", flush=True)


def stock(tasks: int = 10, episodes: int = 5) -> None:
    """The job of ``again`` in LIBERO's own loop, in one process."""
    os.environ.update(choose_display().variables())
    start, building = time.perf_counter(), 0.0
    for task in Libero(SUITE, range(tasks)).tasks:
        before = time.perf_counter()
        loop = StockLoop(task, 256)
        building += time.perf_counter() - before
        for _ in range(episodes):
            loop.reset()
            for action in ACTIONS.tolist():
                loop.step(action)
        loop.close()
    print(f"{tasks} x {episodes}: {time.perf_counter() - start:.1f} s, of which {building:.1f} s building")


def worker_gigabytes() -> tuple[float, float]:
    """What the largest worker holds now, and the most that it has held."""
    worker = max(psutil.Process().children(), key=lambda child: child.memory_info().rss)
    peak = Path(f"/proc/{worker.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return worker.memory_info().rss / 1e9, int(peak) * 1024 / 1e9


def memory(episodes: int = 16, tasks: int = 2, suite: str = SUITE, loaded_tasks: int = 1) -> None:
    """A worker's memory with both cameras, as it plays ``episodes`` at a time of each task, and then twice as many."""
    # Imported here, so that `batches` also runs at commits that lack them.
    from lightning_vla_eval.sim.pool import WorkerPool
    from lightning_vla_eval.sim.simulator import Job, Reset, Step

    libero = Libero(suite, range(tasks), loaded_tasks=loaded_tasks)
    pool = WorkerPool(libero, 1, libero.default_timeout)

    def gigabytes(task: str, count: int) -> tuple[float, float]:
        resets = {n: Reset(Job(Scene(0, "test", task, n), "in_distribution"), 1) for n in range(count)}
        for request in (resets, dict.fromkeys(resets, Step(ACTIONS[:CHUNK]))):
            pool.send(0, request)
            if isinstance(fault := pool.receive(0), Exception):
                raise fault
        return worker_gigabytes()

    for task in libero.tasks:
        held, peak = gigabytes(task.name, episodes)
        print(f"{task.name}, {episodes} episodes: {held:.2f} GB, and {peak:.2f} GB at the peak so far", flush=True)
    more, _ = gigabytes(task.name, 2 * episodes)
    print(f"{1e3 * (more - held) / episodes:.1f} MB for each further episode")
    pool.close()


if __name__ == "__main__":
    CLI([batches, again, stock, memory])
