"""Follows a running job: evaluates each new checkpoint, draws its curves, and keeps the best."""

import json
import os
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_vla_eval._checks import check_choice, check_count
from lightning_vla_eval.analysis.runs import differences
from lightning_vla_eval.callback.keys import Mode, rollout_modes, rollout_values, worst_case_values
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.sim.records import new_run_id
from lightning_vla_eval.study.board import Board, log_folder
from lightning_vla_eval.study.checkpoints import UnreadableCheckpoint, weights_digest
from lightning_vla_eval.study.evaluate import Recorder, Scored, check_output
from lightning_vla_eval.study.inbox import Inbox
from lightning_vla_eval.study.journal import Journal
from lightning_vla_eval.study.ledger import Ledger
from lightning_vla_eval.study.plan import Plan

BEST_NAME = "best.ckpt"


@dataclass(frozen=True)
class Watched:
    """One checkpoint's results, its ``value`` of the monitored key, and whether that is the best so far."""

    scored: Scored
    monitor: str
    value: float
    is_best: bool


def watch_run(
    run: str | os.PathLike[str],
    plan_for: Callable[[Path], Plan],
    *,
    checkpoints: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    monitor: str | None = None,
    patience: float | None = None,
    backlog: int = 8,
    poll: float = 0.5,
) -> Iterator[Watched]:
    """Yield each checkpoint's results once they are stored. What ``output`` holds already is not done again.

    Args:
        run: the folder that training logs to. It need not exist yet.
        plan_for: the plan for one checkpoint.
        checkpoints: where they appear; by default under ``run``.
        output: for the records and the best checkpoint; by default ``run/watch``.
        monitor: the key that picks the best; by default ``rollout/score``, or else ``val/energy_score``.
        patience: end after this many seconds without a new checkpoint.
        backlog: the most checkpoints that are kept as copies while they wait.
        poll: seconds between looks.
    """
    check_count("backlog", backlog)
    if patience is not None and not patience >= 0:
        raise ValueError(f"patience must be 0 or more seconds, got {patience!r}.")
    run = Path(run)
    source, folder = Path(checkpoints or run), Path(output or run / "watch")
    for path in (run, source):
        if path.is_file():
            raise ValueError(f"Expected a run's folder, but {path} is a file. For one checkpoint, use `evaluate`.")
    if folder.resolve() in (source.resolve(), *source.resolve().parents, run.resolve()):
        raise ValueError(f"--output needs a folder of its own, such as {run / 'watch'}.")
    log_folder(run)
    check_output(folder)
    deadline = _deadline(patience)
    # Nothing is made before the run is there: a logger would take a folder that exists for a finished version.
    while not (run.exists() and source.exists()):
        if time.monotonic() >= deadline:
            raise ValueError(f"There is no folder {source if run.exists() else run}.")
        time.sleep(poll)
    with ExitStack() as stack:
        stack.enter_context(_locked(folder))
        watcher = _Watcher(run, folder, plan_for, monitor, stack)
        inbox = stack.enter_context(Inbox(source, folder / "waiting", watcher.ledger.handled, backlog, poll))
        while (copy := inbox.next()) or time.monotonic() < deadline:
            if copy is None:
                time.sleep(poll)
                continue
            if watched := watcher.handle(copy):
                yield watched
            deadline = _deadline(patience)


def _deadline(patience: float | None) -> float:
    return time.monotonic() + (float("inf") if patience is None else patience)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "watch.lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another watcher is at work in {folder}.") from None
    with lock:
        yield


class _Watcher:
    """Each step of ``handle`` can be repeated, so a kill at any point loses nothing."""

    def __init__(
        self, run: Path, folder: Path, plan_for: Callable[[Path], Plan], monitor: str | None, stack: ExitStack
    ) -> None:
        self._run, self._folder, self._plan_for, self._monitor, self._stack = run, folder, plan_for, monitor, stack
        self.ledger = Ledger.read(folder)
        self.ledger.write(folder)  # which keeps every inbox out of this folder
        self._tools: tuple[Recorder, Board] | None = None

    def handle(self, copy: Path) -> Watched | None:
        watched, ledger = None, self.ledger
        if copy.name not in ledger.handled:
            try:
                watched = self._evaluate(copy)
            except Exception as error:
                is_archive = zipfile.is_zipfile(copy)
                if is_archive and not (isinstance(error, UnreadableCheckpoint) and ledger.weights):
                    raise  # the set-up's fault, so the copy waits for a mended one
                warnings.warn(f"{_original_name(copy)} is damaged, and is passed over: {error}", stacklevel=2)
            else:
                ledger.handled.append(copy.name)
                ledger.write(self._folder)
        if ledger.best and ledger.best["copy"] == copy.name:
            copy.replace(self._folder / BEST_NAME)
        else:
            copy.unlink()
        return watched

    def _evaluate(self, copy: Path) -> Watched | None:
        plan, ledger = self._plan_for(copy), self.ledger
        ((found, config),) = plan.configs.items()
        weights = weights_digest(copy) or found.digest
        if ledger.weights.get(str(found.step)) == weights:
            return None  # a twin, such as last.ckpt
        # One id for all, even where only their paths could tell that they belong together.
        ledger.run = ledger.run or (found.run if found.is_stamped else new_run_id())
        seed = config.seed if found.training_seed is None else found.training_seed
        checkpoint = replace(found, run=ledger.run, digest=weights, training_seed=seed)
        plan = replace(plan, configs={checkpoint: config})
        monitor = self._monitor or ("rollout/score" if plan.rollouts else "val/energy_score")
        recorder, board = self._tools = self._tools or self._start(plan, monitor)
        scored = recorder.score(Journal(self._folder, plan, checkpoint, overwrite=True))

        values, judged, modes = _keys(scored, plan)
        if not self._monitor and monitor not in modes:  # several loaders
            monitor = next(iter(modes))
        check_choice("key to monitor", monitor, modes)
        board.write(checkpoint.step, values, scored.evaluation, self._folder)
        ledger.weights[str(checkpoint.step)] = weights
        is_best = ledger.offer(checkpoint.step, judged[monitor], copy.name, modes[monitor])
        named = replace(checkpoint, path=Path(_original_name(copy)))
        return Watched(replace(scored, checkpoint=named), monitor, judged[monitor], is_best)

    def _start(self, plan: Plan, monitor: str) -> tuple[Recorder, Board]:
        settings: dict = {"monitor": monitor, "max_examples": plan.max_examples}
        if rollouts := plan.rollouts:
            suite = {"suite": rollouts.suite.name, "the suite's settings": rollouts.suite.protocol()}
            played = {"episodes": rollouts.episode_count, "conditions": rollouts.condition_names}
            settings |= suite | played | {key: getattr(rollouts, key) for key in ("split", "seed", "execute")}
            if monitor.startswith("rollout/"):
                check_choice("key to monitor", monitor, _monitorable(rollout_modes(rollouts)))
        settings = json.loads(json.dumps(settings, default=str))
        if self.ledger.weights and (unlike := differences(settings, self.ledger.settings or {})):
            raise ValueError(
                f"{self._folder} was watched in another way, and the scores could not be compared: "
                f"{'; '.join(unlike.values())}. Give the earlier options, or another --output."
            )
        self.ledger.settings = settings
        self.ledger.write(self._folder)  # the run's id, under which a first evaluation can be resumed
        runner = self._stack.enter_context(RolloutRunner(rollouts)) if rollouts else None
        board = self._stack.enter_context(closing(Board(log_folder(self._run), plan.name)))
        return Recorder(self._folder, runner, plan.team), board


def _keys(scored: Scored, plan: Plan) -> tuple[dict[str, float], dict[str, float], dict[str, str]]:
    """The values for the curves; those for the monitor, which errors never help; and the modes of the keys."""
    values = judged = scored.scores
    modes: dict[str, Mode] = {key: None if "sample_spread" in key or "_se/" in f"{key}/" else "min" for key in values}
    if scored.evaluation and plan.rollouts:
        episodes, suite = scored.evaluation.episodes, plan.rollouts.suite
        values = values | {key: value for key, value in rollout_values(episodes, suite).items() if value is not None}
        judged = values | worst_case_values(episodes, suite)
        modes |= rollout_modes(plan.rollouts)
    return values, judged, _monitorable(modes)


def _monitorable(modes: dict[str, Mode]) -> dict[str, str]:
    return {key: mode for key, mode in modes.items() if mode and not key.endswith("/seconds")}


def _original_name(copy: Path) -> str:
    return copy.name.partition("_")[2]
