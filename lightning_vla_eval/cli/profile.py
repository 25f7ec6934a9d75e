"""``lightning-vla-eval profile``."""

import os

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.suites import Libero, Tabletop  # noqa: F401 (--suite finds imported classes by their name)


def profile(
    suite: Suite | None = None,
    checkpoint: str | None = None,
    config: str | None = None,
    load: str | None = None,
    execute: int | None = None,
    steps: int = 200,
) -> None:
    """Time the observation, the control step and the policy on one simulator, and print the loop's rate.

    Args:
        suite: as in --suite Libero --suite.suites libero_goal; by default the checkpoint's, or else the tabletop.
        checkpoint: the policy to time; without one, the actions are zero.
        config: the file that fit takes; by default the config.yaml that the checkpoint's run saved.
        load: your own function from a path to a LightningModule or a Policy, as in my_module.load.
        execute: the actions that run from each chunk.
        steps: the control steps to time.
    """
    from rich.console import Console
    from rich.table import Column, Table

    from lightning_vla_eval.evaluation.rollout.profiling import profile_loop
    from lightning_vla_eval.evaluation.rollout.settings import Rollouts

    if checkpoint is None:
        if config or load:
            raise InputError("--config and --load say how to read a checkpoint: give --checkpoint too.")
        rollouts = Rollouts(suite or Tabletop(), execute=execute)
        os.environ.update(rollouts.suite.worker_environment(0))  # this process stands in for a worker
        found = profile_loop(rollouts, steps=steps)
    else:
        from lightning_vla_eval.study import make_plan
        from lightning_vla_eval.study.profiling import profile_checkpoint

        plan = make_plan([checkpoint], config, load=load, suite=suite).playing(execute=execute)
        rollouts, found = plan.required_rollouts(), profile_checkpoint(plan, steps)

    numbers = (Column(name, justify="right") for name in ("Calls", "ms each", "Share"))
    table = Table("Part", *numbers, title=f"{rollouts.suite.name}: {rollouts.suite.tasks[0].name}")
    parts = {"observation": found.observation, "control step": found.step}
    for name, part in (parts | {"policy" if checkpoint else "policy (idle)": found.policy}).items():
        table.add_row(name, str(part.calls), f"{1000 * part.each:.2f}", f"{part.seconds / found.loop_seconds:.0%}")
    Console().print(table)
    print(
        f"Loop: {found.hertz:.1f} Hz with {found.execute} actions to a chunk; real time is {found.control_rate:g} Hz."
    )
    print(f"A reset takes {1000 * found.reset.each:.1f} ms. Loading and the first chunk took {found.loading:.1f} s.")
