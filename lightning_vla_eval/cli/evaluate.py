"""``lightning-vla-eval evaluate``."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from rich.console import Console

from lightning_vla_eval.analysis.choice import Choice
from lightning_vla_eval.analysis.sweep import check_drop
from lightning_vla_eval.cli.lines import critical_line, scored_line, speaker
from lightning_vla_eval.report.content import build_report
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.text_formats import print_report
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study import Sweep, evaluate_checkpoints, launched_team, make_plan
from lightning_vla_eval.suites import Libero, Tabletop  # noqa: F401 (--suite finds imported classes by their name)


def evaluate(
    checkpoints: list[str],
    config: str | None = None,
    output: str | None = None,
    episodes: int | None = None,
    conditions: list[str] | None = None,
    split: Literal["test", "selection", "validation"] | None = None,
    sweep: str | None = None,
    drop: float = 0.2,
    max_examples: int | None = None,
    load: str | None = None,
    suite: Suite | None = None,
    name: str | None = None,
    workers: int | None = None,
    accelerator: str = "auto",
) -> None:
    """Score saved checkpoints on held-out data and on the test split. Repeat the command to resume it.

    Args:
        checkpoints: files, or folders that hold .ckpt files, with spaces between them.
        config: the file that fit takes; by default the config.yaml that each run saved.
        output: the folder for the records; by default one under runs/evaluate.
        episodes: for each task and condition; by default the suite's number. 0 leaves the rollouts out.
        conditions: their names; by default all.
        split: by default test.
        sweep: play a graded condition in place of the suite's, as in camera_jitter=0.01,0.02,0.04.
        drop: the fall in the success rate that marks a sweep's critical value.
        max_examples: the size of the held-out subset; by default the callback's. 0 leaves the held-out pass out.
        load: your own function from a path to a LightningModule or a Policy, as in my_module.load.
        suite: in place of the config's.
        name: which of the config's callbacks to follow.
        workers: simulator processes; 0 simulates in this one.
        accelerator: as for a Trainer.
    """
    check_drop(drop)
    graded = None if sweep is None else Sweep.parse(sweep)
    if graded and conditions:
        raise ValueError("--sweep takes the place of the suite's conditions, so it cannot go with --conditions.")
    with launched_team() as team:
        say = speaker(team)
        plan = make_plan(checkpoints, config, load=load, suite=suite, name=name, accelerator=accelerator, team=team)
        swept = graded.on(plan.required_rollouts().suite) if graded else None
        plan = plan.narrowed(episodes, max_examples, suite=swept, conditions=conditions, split=split, workers=workers)
        folder = Path(output).expanduser() if output else plan.default_folder("evaluate")
        say(f"Records go to {folder}")
        evaluate_checkpoints(plan, folder, lambda result: say(scored_line(result)))
    if team.rank:
        return
    try:
        report = build_report([folder], choice=Choice(step="last"))
    except ValueError as error:
        print(printable(f"The records are stored, but do not make one table. {error}"))
        return
    if plan.rollouts:
        print()
        print_report(report, Console())
    if graded and swept:
        found = graded.critical(swept, report.conditions, drop)
        print("", *(critical_line(graded.field, drop, critical) for critical in found), sep="\n")
        summary = {**asdict(graded), "drop": drop, "critical": [asdict(critical) for critical in found]}
        (folder / "sweep.json").write_text(json.dumps(summary, indent=2) + "\n")
    step = " --step last" if len(set(report.source.steps.values())) > 1 else ""
    print(printable(f"For a page: lightning-vla-eval report {shlex.quote(str(folder))}{step} --output report.html"))
