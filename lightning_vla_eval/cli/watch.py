"""``lightning-vla-eval watch``."""

import os
from contextlib import nullcontext, suppress
from pathlib import Path

from lightning_vla_eval._checks import check_count
from lightning_vla_eval.cli.lines import watched_line
from lightning_vla_eval.evaluation.isolation import torch_threads
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study import Plan, make_plan, watch_run
from lightning_vla_eval.study.board import log_folder
from lightning_vla_eval.study.cluster import detect_cluster
from lightning_vla_eval.study.config import saved_config
from lightning_vla_eval.study.ledger import BEST_NAME, Ledger
from lightning_vla_eval.suites import Libero, Tabletop  # noqa: F401 (--suite finds imported classes by their name)


def watch(
    run: str,
    config: str | None = None,
    checkpoints: str | None = None,
    output: str | None = None,
    monitor: str | None = None,
    patience: float | None = None,
    backlog: int = 8,
    episodes: int | None = None,
    conditions: list[str] | None = None,
    max_examples: int | None = None,
    load: str | None = None,
    suite: Suite | None = None,
    name: str | None = None,
    workers: int | None = None,
    accelerator: str = "auto",
) -> None:
    """Follow a running job: evaluate each new checkpoint, add its curves to the job's TensorBoard run, keep the best.

    Args:
        run: the folder that training logs to, such as lightning_logs/version_0. It need not exist yet.
        config: the file that fit takes; by default the config.yaml that the run saved, or with --load none.
        checkpoints: the folder where they appear, if it is not under the run's.
        output: the folder for the records and best.ckpt; by default watch, in the run's folder.
        monitor: the key that picks the best; by default rollout/score, or without a simulator val/energy_score.
        patience: end after this many seconds without a new checkpoint; 0 does what is there. By default, never.
        backlog: the most checkpoints that are kept as copies while they wait their turn.
        episodes: for each task and condition; by default the callback's. 0 leaves the rollouts out.
        conditions: their names; by default the callback's.
        max_examples: the size of the held-out subset; by default the callback's. 0 leaves the held-out pass out.
        load: your own function from a path to a LightningModule or a Policy, as in my_module.load.
        suite: in place of the config's, as in --suite Tabletop.
        name: which of the config's callbacks to follow.
        workers: simulator processes; 0 simulates in this one.
        accelerator: as for a Trainer.
    """
    if detect_cluster():
        raise ValueError("A watcher is one process: start it without torchrun, or as a single SLURM task.")
    check_count("episodes", episodes or 0, minimum=0)
    if config and not Path(config).expanduser().is_file():
        raise ValueError(f"There is no config file {config}.")
    root = Path(run).expanduser()
    source, folder = Path(checkpoints or root).expanduser(), Path(output or root / "watch").expanduser()

    def plan_for(checkpoint: Path) -> Plan:
        file = config or (None if load else saved_config(log_folder(root)))
        plan = make_plan([checkpoint], file, load=load, suite=suite, name=name, accelerator=accelerator)
        return plan.as_in_training().narrowed(episodes, max_examples, conditions=conditions, workers=workers)

    print(
        printable(f"Watching for .ckpt files in {source}{'' if source.exists() else ', which is not there yet'}"),
        flush=True,
    )
    options: dict = {"monitor": monitor, "patience": patience, "backlog": backlog}
    # Beside a training job, torch's threads would spin while they wait for each other's turn on a core.
    threads = nullcontext() if "OMP_NUM_THREADS" in os.environ else torch_threads(1)
    with suppress(KeyboardInterrupt), threads:
        for watched in watch_run(root, plan_for, checkpoints=source, output=folder, **options):
            print(watched_line(watched), flush=True)
    if best := Ledger.read(folder).best:
        where = folder / BEST_NAME if (folder / BEST_NAME).exists() else f"{folder / BEST_NAME} has been removed"
        print(printable(f"Best checkpoint by {best['monitor']}, from step {best['step']}: {where}"))
    else:
        print("No checkpoint has a score yet.")
