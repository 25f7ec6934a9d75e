"""The report command's time and peak memory against the number of records: python benchmarks/report_scale.py

The records are synthetic: 3 seeds and 11 conditions, either as one large evaluation for each seed or as a long run
of evaluations of 100 episodes. A million of them take 0.7 GB in the temporary folder. Needs Linux or macOS.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from lightning_vla_eval.records import Episode, Evaluation, HeldOutScores, RecordWriter

SEEDS = 3
CONDITIONS = {"in_distribution": "none"} | {f"condition_{index}": "camera" for index in range(10)}
METRICS = ("energy_score", "velocity_loss", "action_mse", "reverse_kl", "sample_spread")
PROTOCOL = {"suite": "synthetic", "split": "test", "seed": 0, "execute": 4, "history": 1, "settings": {}}


def write_runs(folder: Path, steps: int, episodes: int) -> None:
    generator = np.random.default_rng(0)
    for seed in range(SEEDS):
        records = RecordWriter(folder / f"seed_{seed}")
        for step in range(1, steps + 1):
            played = [
                Episode("synthetic", name, axis, "push", index, "push the red puck", outcome, 40, f"{index:016x}", 120)
                for name, axis in CONDITIONS.items()
                for index, outcome in enumerate(generator.choice(["success", "timeout"], episodes, p=[0.8, 0.2]))
            ]
            records.add(Evaluation(f"run{seed}", None, step, seed, PROTOCOL, played))
            scores = {f"val/{metric}": 1 / step + generator.random() / 10 for metric in METRICS}
            records.add(HeldOutScores(f"run{seed}", None, step, seed, scores))


def measure(folder: Path) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of a report in every format."""
    command = [sys.executable, "-m", "lightning_vla_eval", "report", str(folder), "--output", str(folder / "report")]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[3_300, 100_000, 330_000, 1_000_000])
    sizes = parser.parse_args().records
    print("| shape | records | CPU seconds | peak MB |\n|:--|--:|--:|--:|")
    for shape in ("one step", "many steps"):
        for size in sizes:
            per_cell = -(-size // (SEEDS * len(CONDITIONS)))
            steps, episodes = (1, per_cell) if shape == "one step" else (-(-per_cell // 100), 100)
            with tempfile.TemporaryDirectory() as folder:
                # A child's peak memory starts from its parent's, so this process must stay small.
                writer = multiprocessing.Process(target=write_runs, args=(Path(folder), steps, episodes))
                writer.start()
                writer.join()
                if writer.exitcode:
                    raise RuntimeError("The records could not be written.")
                seconds, megabytes = measure(Path(folder))
            count = SEEDS * len(CONDITIONS) * steps * episodes
            print(f"| {shape} | {count:,} | {seconds:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
