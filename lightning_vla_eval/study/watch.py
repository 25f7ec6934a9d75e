"""Follows a running job: evaluates each new checkpoint, draws its curves, and keeps the best."""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_vla_eval._checks import check_choice, check_count
from lightning_vla_eval.analysis.runs import differences
from lightning_vla_eval.callback.keys import Mode, rollout_modes, rollout_values, worst_case_values
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.study.board import Board, log_folder
from lightning_vla_eval.study.checkpoints import (
    Checkpoint,
    UnreadableCheckpoint,
    identify,
    refuse_if_cut_short,
    weights_digest,
)
from lightning_vla_eval.study.evaluate import Recorder, Scored, check_output
from lightning_vla_eval.study.inbox import Inbox
from lightning_vla_eval.study.journal import Journal
from lightning_vla_eval.study.ledger import BEST_NAME, Ledger
from lightning_vla_eval.study.plan import Plan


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
            watched = watcher.handle(copy, inbox.origin(copy))
            inbox.remove(copy)
            if watched:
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
        if monitor and self.ledger.best and monitor != self.ledger.best["monitor"]:
            self._check_unchanged((self.ledger.settings or {}) | {"monitor": monitor})
        self.ledger.write(folder)  # it holds the run's id, and keeps every inbox out of this folder
        self._tools: tuple[Recorder, Board] | None = None

    def handle(self, copy: Path, origin: Path) -> Watched | None:
        """Any other error than an unreadable file is the set-up's fault, so the copy waits for a mended one."""
        watched, ledger = None, self.ledger
        if copy.name not in ledger.handled:
            try:
                watched = self._evaluate(copy, origin)
            except UnreadableCheckpoint as error:
                warnings.warn(f"{str(error).replace(str(copy), str(origin))}. It is passed over.", stacklevel=2)
            else:
                ledger.handled.append(copy.name)
                ledger.write(self._folder)
        if ledger.best and ledger.best["copy"] == copy.name:
            copy.replace(self._folder / BEST_NAME)
        return watched

    def _evaluate(self, copy: Path, origin: Path) -> Watched | None:
        refuse_if_cut_short(copy)
        plan, ledger = self._plan_for(copy), self.ledger
        ((as_copy, config),) = plan.configs.items()
        found, weights = identify(copy, origin, plan.name), weights_digest(copy) or as_copy.digest
        # One id for all that hold none, even where their paths do not show that they belong together.
        run = found.run if found.is_stamped else ledger.run
        if ledger.weights.get(key := f"{run} {found.step}") == weights:
            return None  # a twin, such as last.ckpt
        seed = config.seed if found.training_seed is None else found.training_seed
        checkpoint = Checkpoint(copy, weights, run, found.step, seed)
        plan = replace(plan, configs={checkpoint: config})
        monitor = self._monitor or ("rollout/score" if plan.rollouts else "val/energy_score")
        recorder, board = self._tools = self._tools or self._start(plan, monitor)
        scored = recorder.score(Journal(self._folder, plan, checkpoint, overwrite=True))

        values, judged, modes = _keys(scored, plan)
        if not self._monitor and monitor not in modes:  # several loaders
            monitor = next(iter(modes))
        check_choice("key to monitor", monitor, modes)
        board.write(checkpoint.step, values, scored.evaluation, self._folder)
        ledger.weights[key] = weights
        details = {
            "step": found.step,
            "monitor": monitor,
            "origin": os.path.relpath(origin.resolve(), self._folder.resolve()),
        }
        is_best = ledger.offer(judged[monitor], modes[monitor], copy=copy.name, **details)
        named = replace(checkpoint, path=origin)
        return Watched(replace(scored, checkpoint=named), monitor, judged[monitor], is_best)

    def _check_unchanged(self, settings: dict) -> None:
        if self.ledger.weights and (unlike := differences(settings, self.ledger.settings or {})):
            raise ValueError(
                f"{self._folder} was watched in another way, and the scores could not be compared: "
                f"{'; '.join(unlike.values())}. Give the earlier options, or another --output."
            )

    def _start(self, plan: Plan, monitor: str) -> tuple[Recorder, Board]:
        identity = plan.identity(next(iter(plan.configs)))
        settings: dict = {key: identity[key] for key in ("model", "data", "callback", "trainer", "max_examples")}
        settings |= {"monitor": monitor, "load": getattr(plan.load, "__qualname__", None)}
        if rollouts := plan.rollouts:
            suite = {"suite": rollouts.suite.name, "the suite's settings": rollouts.suite.protocol()}
            played = {"episodes": rollouts.episode_count, "conditions": rollouts.condition_names}
            settings |= suite | played | {key: getattr(rollouts, key) for key in ("split", "seed", "execute")}
            if monitor.startswith("rollout/"):
                check_choice("key to monitor", monitor, _monitorable(rollout_modes(rollouts)))
        settings = json.loads(json.dumps(settings, default=str))
        self._check_unchanged(settings)
        self.ledger.settings = settings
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
