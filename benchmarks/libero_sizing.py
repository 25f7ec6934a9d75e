"""What one worker needs for LIBERO's published protocol, and from that a projection for its 2,000 episodes.

    python -m benchmarks.libero_sizing

The policy takes no time and solves nothing, so every episode runs to its step limit.
"""

import time

import psutil
import torch

from benchmarks.libero_stock import wandering_actions
from lightning_vla_eval import RolloutRunner, Rollouts, SamplerPolicy
from lightning_vla_eval.suites.libero import Libero
from lightning_vla_eval.suites.libero.protocols import SUITES

GPUS, EPISODES, TASKS = 8, 2000, 40
POLICY_SECONDS = (0.0, 0.1, 0.4)


def measure(name, workers):
    """The seconds to start and load, the seconds for one episode on each worker, and a worker's gigabytes."""
    suite = Libero(name, [0])
    chunks = torch.from_numpy(wandering_actions(suite.settings.max_steps[name])).reshape(-1, suite.default_execute, 7)

    def timed():
        calls = iter(chunks.repeat_interleave(workers, dim=0))  # the workers take turns
        start = time.perf_counter()
        runner.run(SamplerPolicy(lambda _: next(calls)[None]))
        return time.perf_counter() - start

    with RolloutRunner(Rollouts(suite, episodes=workers, conditions=[], workers=workers)) as runner:
        cold, warm = timed(), timed()
        memory = max(child.memory_info().rss for child in psutil.Process().children())
    return cold - warm, warm, memory / 1e9, len(chunks)


def main():
    print("| Task | Start and load, s | Episode, s | Two at once, s | GB |")
    rows = []
    for name in SUITES:
        rows.append(measure(name, 1))
        load, episode, gigabytes, _ = rows[-1]
        print(f"| {name}_0 | {load:.0f} | {episode:.1f} | {measure(name, 2)[1]:.1f} | {gigabytes:.1f} |", flush=True)
    load, episode, _, chunks = (sum(column) / len(rows) for column in zip(*rows, strict=True))
    print("| Workers for each GPU | GB in all |", *(f"Minutes at {1e3 * call:.0f} ms |" for call in POLICY_SECONDS))
    for workers in (2, 4, 8, 14):
        turns = -(-EPISODES // (GPUS * workers)) * chunks
        # A worker waits for its own batch's call, and the two batches share the GPU. Each rank plays a part of every
        # task, and at worst each load holds up all its workers.
        minutes = [(turns * max(episode / chunks + call, 2 * call) + TASKS * load) / 60 for call in POLICY_SECONDS]
        memory = GPUS * workers * max(row[2] for row in rows)
        print(f"| {workers} | {memory:.0f} |", *(f"{each:.0f} |" for each in minutes))


if __name__ == "__main__":
    main()
