"""``lightning-vla-eval select``."""

from pathlib import Path

from rich.console import Console

from lightning_vla_eval.cli.lines import race_table, speaker
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.factored_table import terminal_table
from lightning_vla_eval.sim import IN_DISTRIBUTION, Suite
from lightning_vla_eval.study import launched_team, make_plan, select_checkpoint
from lightning_vla_eval.suites import Libero, Tabletop  # noqa: F401 (--suite finds imported classes by their name)


def select(
    checkpoints: list[str],
    config: str | None = None,
    output: str | None = None,
    budget: int = 50,
    episodes: int | None = None,
    conditions: list[str] | None = None,
    load: str | None = None,
    suite: Suite | None = None,
    name: str | None = None,
    workers: int | None = None,
    accelerator: str = "auto",
) -> None:
    """Race checkpoints on matched episodes, and confirm the winner on fresh ones. Repeat the command to resume it.

    Args:
        checkpoints: files, or folders that hold .ckpt files, with spaces between them.
        config: the file that fit takes; by default the config.yaml that each run saved.
        output: the folder for the records; by default one under runs/select.
        budget: the race's episodes for each task, as a mean over the checkpoints.
        episodes: the confirmation's, for each task and condition; by default the suite's number.
        conditions: those that the confirmation plays besides the reference.
        load: your own function from a path to a LightningModule or a Policy, as in my_module.load.
        suite: in place of the config's.
        name: which of the config's callbacks to follow.
        workers: simulator processes; 0 simulates in this one.
        accelerator: as for a Trainer.
    """
    with launched_team() as team:
        plan = make_plan(checkpoints, config, load=load, suite=suite, name=name, accelerator=accelerator, team=team)
        plan = plan.playing(episodes=episodes, conditions=conditions or [IN_DISTRIBUTION.name], workers=workers)
        folder = Path(output).expanduser() if output else plan.default_folder("select")
        speaker(team)(f"Records go to {folder}")
        selection = select_checkpoint(plan, folder, budget)
    if team.rank:
        return
    console = Console()
    console.print(race_table(selection))
    console.print(terminal_table(selection.confirmation, "The winner on fresh episodes: the rate to report"))
    print(printable(f"Best checkpoint: {selection.winner.path}"))
