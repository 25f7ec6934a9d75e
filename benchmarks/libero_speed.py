"""Episodes per CPU-second on LIBERO: the stock loop, the stock loop without unread frames, and the suite.

    python -m benchmarks.libero_speed [--suites '[libero_object]'] [--sizes '[128]'] [--episodes 1]

All three play the same episodes with the same actions, 10 to a chunk, and each is warm. The policy wanders over the
objects and runs out of steps, as one does early in training. Short episodes would favour the suite: resets then
weigh more.
"""

import os
from collections.abc import Sequence

import numpy as np
import psutil
import torch
from jsonargparse import CLI

from benchmarks.libero_stock import StockLoop, wandering_actions
from lightning_vla_eval import Rollouts, SamplerPolicy
from lightning_vla_eval.evaluation.rollout.runner import RolloutRunner
from lightning_vla_eval.suites.gl import choose_display
from lightning_vla_eval.suites.libero import Libero
from lightning_vla_eval.suites.libero.protocols import SUITES

CHUNK = 10


def cpu_seconds() -> float:
    """Of this process and its workers."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children(recursive=True)))


def time_stock(suite: Libero, actions: np.ndarray, episodes: int, skip_renders: bool) -> tuple[float, int]:
    loop = StockLoop(suite.tasks[0], suite.settings.image_size)
    loop.env.step([0.1] * 7)  # compiles the controller
    steps, start = 0, cpu_seconds()
    for _ in range(episodes):
        loop.reset(skip_renders)
        for step, action in enumerate(actions.tolist(), start=1):
            steps += 1
            if loop.step(action, render=not skip_renders or (step % CHUNK == 0 and step < len(actions)))[1]:
                break
    seconds = cpu_seconds() - start
    loop.close()
    return seconds, steps


def time_suite(suite: Libero, actions: np.ndarray, episodes: int) -> tuple[float, int]:
    def replay() -> SamplerPolicy:
        chunks = iter(torch.from_numpy(actions).reshape(-1, 1, CHUNK, 7).repeat(episodes, 1, 1, 1))
        policy = SamplerPolicy(lambda observation: next(chunks))
        policy.repeats = False  # asking it again would use up a chunk
        return policy

    suite.envs_per_worker = 1  # the replay needs the episodes one after another
    with RolloutRunner(Rollouts(suite, episodes=episodes, conditions=[], execute=CHUNK, workers=1)) as runner:
        runner.run(replay())
        start = cpu_seconds()
        played = runner.run(replay()).episodes
        return cpu_seconds() - start, sum(episode.steps for episode in played)


def main(suites: Sequence[str] = SUITES, task: int = 0, sizes: Sequence[int] = (128, 256), episodes: int = 1) -> None:
    display = choose_display()
    os.environ.update(display.variables())  # the stock loops render as the workers do
    print(f"{display.renderer} through {display.backend}; CPU-seconds for each episode")
    print("| Task | Pixels | Stock | Skipping renders | Suite | Against stock | Against skipping |")
    for name in suites:
        for size in sizes:
            suite = Libero(name, [task], size)
            actions = wandering_actions(suite.settings.max_steps[name])
            timings = [time_stock(suite, actions, episodes, skip) for skip in (False, True)]
            timings.append(time_suite(suite, actions, episodes))
            if len({steps for _, steps in timings}) > 1:
                raise RuntimeError(f"The loops ran different numbers of steps: {timings}.")
            stock, skipping, ours = (seconds / episodes for seconds, _ in timings)
            row = f"{stock:.1f} | {skipping:.1f} | {ours:.2f} | {stock / ours:.1f}x | {skipping / ours:.1f}x"
            print(f"| {suite.tasks[0].name} | {size} | {row} |", flush=True)


if __name__ == "__main__":
    CLI(main)
