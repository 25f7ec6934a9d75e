"""Each command's wall time and peak memory, on a small job and on ten times as much, beside importing Lightning.

Run it from the repository's root. It trains its own checkpoints, briefly, so most episodes run to their last step.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OURS = (sys.executable, "-m", "lightning_vla_eval")


def measure(*command):
    start = time.perf_counter()
    process = subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(map(str, command))} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main(folder):
    def row(label, *arguments):
        seconds, megabytes = measure(*OURS, *arguments)
        print(f"| {label} | {seconds:.1f} | {seconds / imports:.1f}x | {megabytes:,.0f} |", flush=True)

    imports = min(measure(sys.executable, "-c", "import lightning.pytorch")[0] for _ in range(2))
    print(f"Importing Lightning takes {imports:.1f} s.\n| Command | Seconds | Against the import | Peak MB |")
    row("`--help`", "--help")
    row("`doctor`", "doctor")
    for steps in (200, 2000):
        row(f"`profile`, {steps:,} steps", "profile", "--steps", steps)
    for trials in (1000, 10_000):
        rows = (f"step={trial % 5}.ckpt,{trial // 5},{int(trial % 7 < 4)}" for trial in range(trials))
        (folder / "trials.csv").write_text("\n".join(["checkpoint,start,success", *rows]))
        row(f"`report` on {trials:,} trials", "report", folder / "trials.csv")
    for count in (2, 20):
        run = folder / str(count)
        saver = f"{{every_n_train_steps: 40, save_top_k: -1, dirpath: {run}/checkpoints}}"
        row(
            f"`fit` without the callback, {40 * count} steps",
            *(
                "fit",
                "--model",
                "lightning_vla_eval.minivla.MiniVLA",
                "--data",
                "lightning_vla_eval.minivla.TabletopData",
            ),
            *("--data.demonstrations", 200, "--trainer.max_steps", 40 * count, "--trainer.default_root_dir", run),
            *("--trainer.callbacks", f"[{{class_path: ModelCheckpoint, init_args: {saver}}}]"),
        )
        config = ("--config", next(run.rglob("config.yaml")), "--suite", "Tabletop")
        row(f"`watch`, {count} checkpoints of 110 episodes", "watch", run, *config, "--episodes", 10, "--patience", 0)
        row(f"`select`, {count} checkpoints", "select", run, *config, "--output", run / "selected")
        held_out = ("--episodes", 0, "--output", run / "held_out")
        row(f"`evaluate`, {count} checkpoints, held-out data only", "evaluate", run, *config, *held_out)
        row(f"`select`, {count} checkpoints, without a simulator", "select", run, *config, *held_out)
        row("`report` on those, as HTML", "report", run / "held_out", "--output", run / "ranking.html")
    for episodes in (30, 300):
        evaluate = (
            "evaluate",
            run / "watch/best.ckpt",
            *config,
            "--episodes",
            episodes,
            "--output",
            run / str(episodes),
        )
        row(f"`evaluate`, {11 * episodes:,} episodes", *evaluate)
        row("the same again, with every episode reused", *evaluate)
        row("`report` on those, as HTML", "report", run / str(episodes), "--output", run / "report.html")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
