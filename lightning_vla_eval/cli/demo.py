"""``lightning-vla-eval demo``."""

import logging
import shlex
import shutil
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import cast

import yaml
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.rank_zero import rank_zero_module
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from rich.console import Console

from lightning_vla_eval._arguments import check_count
from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.callback import VLAEvalCallback
from lightning_vla_eval.evaluation import Evaluator, Rollouts
from lightning_vla_eval.minivla import MiniVLA, TabletopData
from lightning_vla_eval.policy.checkpoints import load_checkpoint, origin_of
from lightning_vla_eval.records import Evaluation, Origin
from lightning_vla_eval.records.configs import save_config
from lightning_vla_eval.report.factored_table import terminal_table
from lightning_vla_eval.report.writer import RunWriter
from lightning_vla_eval.suites import Tabletop

_VALIDATIONS = 8


def demo(
    output: str = "runs/demo",
    steps: int = 4000,
    demonstrations: int = 1000,
    validation_episodes: int = 30,
    episodes: int = 100,
    seed: int = 0,
) -> None:
    """Train MiniVLA on the tabletop with the callback, and print the best checkpoint's factored table.

    Args:
        output: where runs go; each gets a new version_N folder there.
        steps: optimizer steps.
        demonstrations: episodes to train on.
        validation_episodes: for each condition at each validation.
        episodes: for each condition in the final table.
        seed: the training seed.
    """
    start = time.monotonic()
    check_count("steps", steps)
    final = Rollouts(Tabletop(), episodes=episodes, split="test")
    rank_zero_module.log.setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")  # between Lightning and torch
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # advice on loader workers that does not apply
    seed_everything(seed, verbose=False)

    module, logger = MiniVLA(), TensorBoardLogger(output, name="", default_hp_metric=False)
    best = ModelCheckpoint(monitor="rollout/score", mode="max")
    evaluate = VLAEvalCallback(rollouts=Rollouts(Tabletop(), episodes=validation_episodes))
    Trainer(
        max_steps=steps,
        val_check_interval=max(steps // _VALIDATIONS, min(steps, 100)),
        check_val_every_n_epoch=None,
        callbacks=[evaluate, best, TQDMProgressBar(refresh_rate=25 if sys.stdout.isatty() else 0)],
        logger=logger,
        devices=1,
        enable_model_summary=False,
    ).fit(module, TabletopData(demonstrations))

    checkpoint = load_checkpoint(best.best_model_path)
    module.load_state_dict(checkpoint["state_dict"])
    step = checkpoint["global_step"]
    origin, folder = cast(Origin, origin_of(checkpoint)), Path(logger.log_dir)
    save_config(folder, origin.branch.id, _config(seed, steps, demonstrations, validation_episodes))
    with Evaluator(rollouts=final) as evaluator, RunWriter(folder / "test") as writer:
        result = evaluator.evaluate(module.configure_eval_policy(), videos=True)
        writer.store(None, replace(cast(Evaluation, result.records(origin, step)[1]), selected=True), result.videos)

    title = f"The best checkpoint (step {step}) on {episodes} fresh episodes per condition"
    Console().print(terminal_table(factored_rows(result.episodes), title))
    tensorboard = shutil.which("tensorboard", path=Path(sys.executable).parent) or "tensorboard"
    print(f"Done in {time.monotonic() - start:.0f} s. Checkpoint: {best.best_model_path}")
    print(f"Curves and clips: {shlex.join([tensorboard, '--logdir', output])}")


def _config(seed: int, steps: int, demonstrations: int, episodes: int) -> str:
    """What ``evaluate`` and ``select`` need to build the demo's model, data and rollouts again."""

    def section(name: str, **arguments: object) -> dict[str, object]:
        return {"class_path": f"lightning_vla_eval.{name}", "init_args": arguments}

    callback = section("VLAEvalCallback", rollouts={"suite": section("suites.Tabletop"), "episodes": episodes})
    parts = {
        "model": section("minivla.MiniVLA"),
        "data": section("minivla.TabletopData", demonstrations=demonstrations),
    }
    return yaml.safe_dump({"seed_everything": seed, **parts, "trainer": {"max_steps": steps, "callbacks": [callback]}})
