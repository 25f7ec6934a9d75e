"""The commands on saved checkpoints, ``evaluate``, ``select`` and ``watch``, and the options that they share."""

import json
import os
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, cast

from rich.console import Console

from lightning_vla_eval import study
from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.analysis.cautions import episode_cautions
from lightning_vla_eval.evaluation import DistributedContext
from lightning_vla_eval.evaluation.inference import torch_threads
from lightning_vla_eval.records import REFERENCE
from lightning_vla_eval.records.files import EPISODES_FILE
from lightning_vla_eval.records.lines import write_keeping
from lightning_vla_eval.records.runs import new_id
from lightning_vla_eval.report.choice import Choice, Runs, Stored
from lightning_vla_eval.report.content import Report, build_reports
from lightning_vla_eval.report.escaping import printable
from lightning_vla_eval.report.factored_table import terminal_table
from lightning_vla_eval.report.findings import seen_scenes
from lightning_vla_eval.report.held_out_tables import error_table, ranking_table
from lightning_vla_eval.report.loading import Contents
from lightning_vla_eval.report.text_formats import console, print_reports, print_tables, terminal_grid
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study.cluster import detect_cluster
from lightning_vla_eval.study.profiling import profile_checkpoint
from lightning_vla_eval.study.reproduction import ReproductionWarning
from lightning_vla_eval.study.served import are_servers
from lightning_vla_eval.study.sweep import CriticalValue, check_drop
from lightning_vla_eval.study.watch import log_folder
from lightning_vla_eval.study.watch_state import BEST_NAME, WatchState
from lightning_vla_eval.suites import Libero, Tabletop  # noqa: F401 (--suite finds imported classes by their name)

_TIMED_STEPS = 40
#: Not an option, as other users of a machine can read a command's arguments.
_API_KEY = "LIGHTNING_VLA_EVAL_API_KEY"
_SHOWN_SCORES = re.compile(r"val/(robust_action_error|energy_score|velocity_loss|action_mse)(/[^/]+)?")


@dataclass
class Options:
    """The options that the three commands share.

    Args:
        config: the file that fit takes; by default the config.yaml that each run saved, or with --load none.
        output: the folder for the records; by default one under runs/, or for watch one in the run's folder.
        episodes: for each task and condition; by default the suite's number, or for watch the callback's. 0
            leaves the rollouts out.
        conditions: their names; by default all for evaluate, the reference for select, and the callback's for watch.
        max_examples: the size of the held-out subset; by default the callback's. 0 leaves the held-out pass out.
        load: your own function from a path to a LightningModule or a Policy, as in my_module.load.
        suite: in place of the config's, as in --suite Tabletop.
        name: which of the config's callbacks to follow.
        workers: simulator processes; 0 simulates in this one.
        accelerator: as for a Trainer.
    """

    config: str | None = None
    output: str | None = None
    episodes: int | None = None
    conditions: list[str] | None = None
    max_examples: int | None = None
    load: str | None = None
    suite: Suite | None = None
    name: str | None = None
    workers: int | None = None
    accelerator: str = "auto"

    def __post_init__(self) -> None:
        warnings.filterwarnings("ignore", category=ReproductionWarning)  # the commands print it in its place

    def make_plan(self, checkpoints: list[Any], team: DistributedContext | None = None) -> study.Plan:
        given: dict = {"load": self.load, "suite": self.suite, "name": self.name, "accelerator": self.accelerator}
        return study.make_plan(checkpoints, self.config, team=team, **given)

    @contextmanager
    def planned(self, given: list[str], team: DistributedContext, **of_servers: Any) -> Iterator[study.Plan]:
        """The plan for checkpoints or for servers, which stay connected inside the block."""
        of_servers = {key: value for key, value in of_servers.items() if value is not None}
        if not are_servers(given):
            if of_servers:
                raise InputError(f"--{next(iter(of_servers))} is for a policy server, as in ws://HOST:PORT.")
            yield self.make_plan(given, team)
            return
        if self.load:
            raise InputError("--load reads a checkpoint, so it cannot go with a server.")
        # A new name reuses nothing, as other weights may be behind the same address.
        weights = of_servers.pop("weights", None) or team.on_rank_zero(lambda: f"served-{new_id()}")
        of_servers |= {"suite": self.suite, "name": self.name, "api_key": os.environ.get(_API_KEY) or None}
        plan, policy = study.make_served_plan(given, weights, self.config, team=team, **of_servers)
        _say(f"To go on after a break, with the same weights served, give --weights {shlex.quote(weights)}", team.rank)
        with policy:
            yield plan

    def narrow(self, plan: study.Plan, **changes: Any) -> study.Plan:
        return plan.narrowed(
            self.episodes, self.max_examples, **{"conditions": self.conditions, "workers": self.workers} | changes
        )

    def announce_folder(self, plan: study.Plan, command: str) -> Path:
        folder = Path(self.output).expanduser() if self.output else plan.default_folder(command)
        _say(f"Records go to {folder}", plan.team.rank)
        return folder


def evaluate(
    checkpoints: list[str],
    split: Literal["test", "selection", "validation"] | None = None,
    sweep: str | None = None,
    drop: float = 0.2,
    weights: str | None = None,
    inputs: str | None = None,
    in_flight: int | None = None,
    timeout: float | None = None,
    **shared: Any,
) -> None:
    """Score saved checkpoints on held-out data and on the test split. Repeat the command to resume it.

    Args:
        checkpoints: files, or folders that hold .ckpt files, with spaces between them. Or the addresses of one
            policy's servers, as in ws://HOST:PORT.
        split: by default test.
        sweep: play a graded condition in place of the suite's, as in camera_jitter=0.01,0.02,0.04.
        drop: the fall in the success rate that marks a sweep's critical value.
        weights: your name for what a server holds. Its stored episodes are reused only under the same name.
        inputs: what a server is sent: plain, openpi_libero (the default on LIBERO), or my_module.my_function.
        in_flight: the requests that each server has at a time; by default 4.
        timeout: the seconds to wait for a server's answer; by default 120.
    """
    options, graded = Options(**shared), None if sweep is None else study.Sweep.parse(sweep)
    if graded:
        check_drop(drop)
        if options.conditions:
            raise InputError("--sweep takes the place of the suite's conditions, so it cannot go with --conditions.")
    of_servers = {"weights": weights, "inputs": inputs, "in_flight": in_flight, "timeout": timeout}
    with study.launched_team() as team, options.planned(checkpoints, team, **of_servers) as plan:
        swept = graded.on(plan.required_rollouts().suite) if graded else None
        plan = options.narrow(plan, suite=swept, split=split)
        folder = options.announce_folder(plan, "evaluate")
        results = study.evaluate_checkpoints(plan, folder, lambda scored: _say_scored(scored, rank=team.rank))
    if team.rank:
        return
    if plan.rollouts:
        # Of these results alone, as the folder may hold others.
        played = [Stored(each.evaluation, folder / EPISODES_FILE) for each in results if each.evaluation]
        try:
            reports = build_reports([Contents(folder, {}, [(folder, Runs(played, []))])], choice=Choice(step="last"))
        except InputError as error:
            _say(f"The records are stored, but do not make one table. {error}")
            return
        print()
        print_reports(reports, Console())
        if graded and swept:
            _report_sweep(graded, plan, drop, [each for each in reports if each.conditions], folder)
        steps = {step for each in reports for step in each.source.steps.values()}
    step = f" --step {steps.pop() if len(steps) == 1 else 'last'}" if plan.rollouts else ""
    _say(f"For a page: lightning-vla-eval report {shlex.quote(str(folder))}{step} --output report.html")


def _report_sweep(sweep: study.Sweep, plan: study.Plan, drop: float, reports: list[Report], folder: Path) -> None:
    suite = plan.required_rollouts().suite
    found = [
        (each.source.model.name, value) for each in reports for value in sweep.critical(suite, each.conditions, drop)
    ]
    print()
    for model, critical in found:
        _say(f"{model}{model and ': '}{_critical_line(sweep.field, drop, critical)}")
    summary = {**asdict(sweep), "drop": drop, "critical": [asdict(value) | {"model": model} for model, value in found]}
    if sweep.is_latency(suite):
        timed = profile_checkpoint(plan, _TIMED_STEPS)
        step, own = 1000 / timed.control_rate, 1000 * timed.policy.each
        for model, critical in found:
            _say(f"{model}{model and ': '}{_latency_line(critical, step, own, plan.required_rollouts().latency)}")
        summary |= {"step_ms": step, "policy_ms": own}
    write_keeping(folder / "sweep.json", (json.dumps(summary, indent=2) + "\n").encode())


def select(checkpoints: list[str], budget: int = 50, **shared: Any) -> None:
    """Find the best checkpoint: on matched episodes and then fresh ones, or without a simulator by held-out scores.

    Args:
        checkpoints: files, or folders that hold .ckpt files, with spaces between them.
        budget: the episodes that choose, for each task, as a mean over the checkpoints.
    """
    options = Options(**shared)
    with study.launched_team() as team:
        plan = options.make_plan(checkpoints, team)
        plan = options.narrow(plan, conditions=options.conditions or ([REFERENCE] if plan.rollouts else None))
        folder = options.announce_folder(plan, "select")
        selection = study.select_checkpoint(plan, folder, budget, lambda scored: _say_scored(scored, rank=team.rank))
    if team.rank:
        return
    if selection.rankings:
        _print_rankings(selection, folder)
    else:
        _print_rounds(selection)
    _say(selection.undecided or f"Best checkpoint: {selection.winner.path}")


def _print_rankings(selection: study.Selection, folder: Path) -> None:
    paths = [each.checkpoint.path.absolute() for each in selection.entrants]
    common = os.path.commonpath([path.parent for path in paths])
    names, result = [str(path.relative_to(common)) for path in paths], cast(study.Scored, selection.scored).result
    tables = [ranking_table(ranking, names, loader) for loader, ranking in selection.rankings.items()]
    tables += [
        error_table(detail, ", ".join(filter(None, (names[0], loader))))
        for loader, detail in result.details.items()
        if detail.by_dimension
    ]
    print_tables(tables, console())
    print()
    notes = [f"The first loader, {next(iter(selection.rankings))}, chooses."] if len(selection.rankings) > 1 else []
    for note in (*notes, *(caution for caution in result.cautions if caution != selection.mismatch)):
        _say(f"Note: {note}")
    if sum(each.checkpoint.step == 0 for each in selection.entrants) < 2:  # the report goes by steps
        _say(f"For a page: lightning-vla-eval report {shlex.quote(str(folder))} --output report.html")


def _print_rounds(selection: study.Selection) -> None:
    confirmed = cast(study.Scored, selection.scored)
    _say_scored(confirmed)
    rows = [
        [str(each.checkpoint.path), str(each.checkpoint.step), f"{each.successes}/{each.episodes}"]
        for each in selection.entrants
    ]
    title = f"Successive halving: {sum(each.episodes for each in selection.entrants)} episodes"
    title += f", of which {selection.reused} were reused" if selection.reused else ""
    Console().print(terminal_grid([["checkpoint", "step", "successes"], *rows], 1, title))
    seen = confirmed.evaluation and seen_scenes(confirmed.evaluation, confirmed.evaluation.seen)
    title = (
        "The first of them on the test split"
        if selection.undecided or seen
        else "The winner on fresh episodes: the rate to report"
    )
    Console().print(terminal_table(selection.confirmation, title))
    for note in filter(None, [seen, *confirmed.result.cautions, *episode_cautions(confirmed.result.episodes)]):
        if note != confirmed.mismatch:
            _say(f"Note: {note}")


def watch(
    run: str,
    checkpoints: str | None = None,
    monitor: str | None = None,
    patience: float | None = None,
    backlog: int = 8,
    **shared: Any,
) -> None:
    """Follow a running job: evaluate each new checkpoint, add its curves to the job's TensorBoard run, keep the best.

    Args:
        run: the folder that training logs to, such as lightning_logs/version_0. It need not exist yet.
        checkpoints: the folder where they appear, if it is not under the run's.
        monitor: the key that picks the best; by default rollout/score, or without a simulator
            val/robust_action_error.
        patience: end after this many seconds without a new checkpoint; 0 does what is there. By default, never.
        backlog: the most checkpoints that are kept as copies while they wait their turn.
    """
    options, root = Options(**shared), Path(run).expanduser()
    if detect_cluster():
        raise InputError("A watcher is one process: start it without torchrun, or as a single SLURM task.")
    check_count("episodes", options.episodes or 0, minimum=0)
    if options.config and not Path(options.config).expanduser().is_file():
        raise InputError(f"There is no config file {options.config}.")
    source, folder = Path(checkpoints or root).expanduser(), Path(options.output or root / "watch").expanduser()

    def plan_for(checkpoint: Path) -> study.Plan:
        own = options if options.config or options.load else replace(options, config=str(log_folder(root)))
        return options.narrow(own.make_plan([checkpoint]).as_in_training())

    _say(f"Watching for .ckpt files in {source}{'' if source.exists() else ', which is not there yet'}")
    # Beside a training job, torch's threads would spin while they wait for each other's turn on a core.
    with suppress(KeyboardInterrupt), nullcontext() if "OMP_NUM_THREADS" in os.environ else torch_threads(1):
        for each in study.watch_run(
            root, plan_for, checkpoints=source, output=folder, monitor=monitor, patience=patience, backlog=backlog
        ):
            best = f". The best so far, with {each.monitor} {each.value:.4g}" if each.is_best else ""
            _say_scored(each.scored, f"Step {each.scored.checkpoint.step}, ", best)
    if kept := WatchState.read(folder).best:
        where = folder / BEST_NAME if (folder / BEST_NAME).exists() else f"{folder / BEST_NAME} has been removed"
        _say(f"Best checkpoint by {kept['monitor']}, from step {kept['step']}: {where}")
    else:
        _say("No checkpoint has a score yet.")


def scored_line(scored: study.Scored) -> str:
    """A checkpoint's main results in one line."""
    parts = [f"{key} {score:.4g}" for key, score in scored.scores.items() if _SHOWN_SCORES.fullmatch(key)]
    if scored.evaluation:
        reference = factored_rows(scored.evaluation.episodes)[0]
        parts.insert(0, f"{reference.successes}/{reference.trials} in distribution")
    earlier = f" (reused: {scored.reused} episodes were played earlier)" if scored.reused else ""
    earlier += f" (no stored episode is reused, as {scored.outdated})" if scored.outdated else ""
    return f"{scored.checkpoint.path}: {', '.join(parts)}{earlier}"


def _say(line: str, rank: int = 0) -> None:
    if rank == 0:
        print(printable(line), flush=True)


def _say_scored(scored: study.Scored, before: str = "", after: str = "", rank: int = 0) -> None:
    _say(before + scored_line(scored) + after, rank)
    if scored.mismatch:
        _say(f"Warning: {scored.mismatch}", rank)


def _latency_line(critical: CriticalValue, step: float, own: float, usual: int) -> str:
    """The critical latency beside the model's own. ``step`` and ``own`` are in milliseconds."""
    steps = usual + (critical.limit if critical.value is None else critical.value)
    return (
        f"The critical latency is {'beyond ' * (critical.value is None)}{steps:.3g} steps, or {steps * step:.0f} ms at "
        f"{1000 / step:g} Hz. On this machine, the model takes {own:.1f} ms for one observation."
    )


def _critical_line(field: str, drop: float, critical: CriticalValue) -> str:
    ends = critical.value, critical.nearest, critical.farthest
    value, nearest, farthest = (f"beyond {critical.limit:g}" if each is None else f"{each:.3g}" for each in ends)
    interval = f"from {nearest} to {farthest}" if critical.nearest is not None else "all beyond it"
    fall, where = ("has not fallen", f"{critical.limit:g}") if critical.value is None else ("falls", value)
    return f"Success {fall} by {100 * drop:g} points at {field} = {where} (95% interval: {interval})."
