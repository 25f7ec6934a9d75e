"""Follows a running job: evaluates each new checkpoint, draws its curves, and keeps the best."""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_vla_eval._arguments import InputError, check_choice, check_count
from lightning_vla_eval.analysis.success import listed
from lightning_vla_eval.analysis.trends import parting
from lightning_vla_eval.evaluation.result import Mode, Result, rollout_keys
from lightning_vla_eval.records import Branch, Origin
from lightning_vla_eval.records.configs import CONFIG_FILE
from lightning_vla_eval.records.files import EPISODES_FILE, RUNS_FOLDER, SCORES_FILE
from lightning_vla_eval.records.lines import set_aside
from lightning_vla_eval.records.types import differences
from lightning_vla_eval.study import checkpoints as files
from lightning_vla_eval.study.checkpoint_queue import CheckpointQueue
from lightning_vla_eval.study.evaluate import CheckpointScorer, Scored, check_output
from lightning_vla_eval.study.plan import Plan
from lightning_vla_eval.study.restoring import MisfitCheckpoint
from lightning_vla_eval.study.watch_state import BEST_NAME, WatchState

#: How many checkpoints may fail to fit the model, with none that does, before the config is blamed.
_MOST_MISFITS = 3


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
    """Follow a running job: score each new checkpoint, add its curves to the job's TensorBoard run, and keep the best.

    Args:
        run: the folder that training logs to. It need not exist yet.
        plan_for: the plan for one checkpoint.
        checkpoints: where they appear; by default under ``run``.
        output: for the records and the best checkpoint; by default ``run/watch``. What it holds is not done again.
        monitor: the key that picks the best; by default ``rollout/score``, or else ``val/robust_action_error``.
        patience: end after this many seconds without a new checkpoint.
        backlog: the most checkpoints that are kept as copies while they wait.
        poll: seconds between looks.

    Yields:
        Each checkpoint's results, once they are stored.

    Example:
        >>> for each in watch_run("runs/version_0", lambda path: make_plan([path], "my.yaml")):  # doctest: +SKIP
        ...     print(each.scored.checkpoint.step, each.value, each.is_best)
    """
    check_count("backlog", backlog)
    if patience is not None and not patience >= 0:
        raise InputError(f"patience must be 0 or more seconds, got {patience!r}.")
    run = Path(run)
    source, folder = Path(checkpoints or run), Path(output or run / "watch")
    for path in (run, source):
        if path.is_file():
            raise InputError(f"Expected a run's folder, but {path} is a file. For one checkpoint, use `evaluate`.")
    if folder.resolve() in (source.resolve(), *source.resolve().parents, run.resolve()):
        raise InputError(f"--output needs a folder of its own, such as {run / 'watch'}.")
    log_folder(run)
    check_output(folder)
    deadline = _deadline(patience)
    # Nothing is made before the run is there: a logger would take a folder that exists for a finished version.
    while not (run.exists() and source.exists()):
        if time.monotonic() >= deadline:
            raise InputError(f"There is no folder {source if run.exists() else run}.")
        time.sleep(poll)
    with ExitStack() as stack:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(folder / "watch.lock").acquire(timeout=0))
        except Timeout:
            raise InputError(f"Another watcher is at work in {folder}.") from None
        watcher = _Watcher(run, folder, plan_for, monitor, stack.enter_context(ExitStack()))
        queue = stack.enter_context(CheckpointQueue(source, folder / "waiting", watcher.state.handled, backlog, poll))
        misfit = None
        while (copy := queue.next()) or time.monotonic() < deadline:
            if copy is None:
                time.sleep(poll)
                continue
            try:
                watched = watcher.handle(copy, queue.origin(copy))
            except MisfitCheckpoint as error:
                # Until some checkpoint fits, the config may be at fault. The copy then waits for a restart.
                misfit = InputError(str(error).replace(str(copy), str(queue.origin(copy))))
                queue.held_back.add(copy)
                if len(queue.held_back) == _MOST_MISFITS:
                    raise misfit from None
                warnings.warn(f"{misfit} It waits until another fits.", stacklevel=2)
                continue
            queue.remove(copy)
            if watched:
                queue.held_back.clear()
                yield watched
            deadline = _deadline(patience)
        if misfit and queue.held_back:
            raise misfit


def _deadline(patience: float | None) -> float:
    return time.monotonic() + (float("inf") if patience is None else patience)


def log_folder(run: Path) -> Path:
    """The one folder at or under ``run`` that training logs to."""
    for sign in ("events.out.tfevents.*", "config.yaml", "hparams.yaml"):
        folders = {file.parent for file in run.rglob(sign) if file.parent.parent != run / RUNS_FOLDER}
        if len(outermost := sorted(each for each in folders if folders.isdisjoint(each.parents))) > 1:
            raise InputError(f"{run} holds several runs: {listed(outermost)}. Watch one of them.")
        if outermost:
            return outermost[0]
    return run


class _Watcher:
    """Scores one copied checkpoint at a time. Each step can be repeated, so a kill at any point loses nothing."""

    def __init__(
        self, run: Path, folder: Path, plan_for: Callable[[Path], Plan], monitor: str | None, stack: ExitStack
    ) -> None:
        self._run, self._folder, self._plan_for, self._monitor, self._stack = run, folder, plan_for, monitor, stack
        self.state = WatchState.read(folder)
        if monitor and self.state.best and monitor != self.state.best["monitor"]:
            self._check_unchanged((self.state.settings or {}) | {"monitor": monitor})
        self.state.write(folder)  # it holds the run's id, and keeps every queue out of this folder
        self._scorer: tuple[object, CheckpointScorer] | None = None
        self._has_scored = False

    def handle(self, copy: Path, origin: Path) -> Watched | None:
        """Score a copy. After an error that lies in the set-up and not in the file, it waits for a restart."""
        watched, state = None, self.state
        if copy.name not in state.handled:
            try:
                watched = self._evaluate(copy, origin)
            except files.UnusableCheckpoint as error:
                if isinstance(error, MisfitCheckpoint) and not state.weights:
                    raise
                files.pass_over(str(error).replace(str(copy), str(origin)))
            else:
                state.handled.append(copy.name)
                state.write(self._folder)
        if state.best and state.best["copy"] == copy.name:
            copy.replace(self._folder / BEST_NAME)
        return watched

    def _evaluate(self, copy: Path, origin: Path) -> Watched | None:
        files.refuse_if_cut_short(copy)
        state, weights = self.state, files.weights_digest(copy)
        plan, checkpoint = self._plan(copy, origin)
        known = state.weights.get(self._key(checkpoint))
        if known == (weights := weights or checkpoint.digest):
            return None  # a twin, such as last.ckpt
        if known and not checkpoint.has_run_id:  # training has gone back, or has begun again
            checkpoint = replace(
                checkpoint, branch=checkpoint.origin.continued(checkpoint.step - 1, checkpoint.branch.recipe).branch
            )
        monitor = self._monitor or ("rollout/score" if plan.rollouts else self._default_held_out_key())
        scorer, measure = self._scorer_for(plan, checkpoint, monitor)
        scored = scorer.score(plan, checkpoint, origin)

        result = replace(scored.result, name=None)
        modes = _monitorable(result.modes)
        if not self._monitor and monitor not in modes:  # several loaders
            monitor = next(iter(modes))
        check_choice("key to monitor", monitor, modes)
        self._draw(scorer, scored)
        if not checkpoint.has_run_id:
            state.branch = asdict(checkpoint.branch)
        state.weights[self._key(checkpoint)], value = weights, result.monitor_values[monitor]
        is_best = self._competes(scorer, checkpoint, measure) and state.update_best(
            value,
            modes[monitor],
            copy=copy.name,
            step=checkpoint.step,
            monitor=monitor,
            origin=os.path.relpath(origin.resolve(), self._folder.resolve()),
            run=checkpoint.run,
            measure=measure,
            branch={} if checkpoint.has_run_id else state.branch,
            started=checkpoint.branch.started if checkpoint.has_run_id else 0,
        )
        self._has_scored = True
        return Watched(scored, monitor, value, is_best)

    def _default_held_out_key(self) -> str:
        """A watcher that began on the energy score goes on with it, so that its best stays comparable."""
        began = (self.state.settings or {}).get("monitor")
        return began if began == "val/energy_score" else "val/robust_action_error"

    def _plan(self, copy: Path, origin: Path) -> tuple[Plan, files.Checkpoint]:
        """The plan for a copy, whose checkpoint has the identity of its original."""
        plan = self._plan_for(copy)
        ((as_copy, config),) = plan.configs.items()
        found = files.identify(copy, plan.name, saved_at=origin)
        recipe = {key: value for key, value in as_copy.branch.recipe.items() if key != "path"}
        seed = config.seed if found.training_seed is None else found.training_seed
        if not (self.state.weights or found.has_run_id):
            self.state.run = found.run  # as `evaluate` would call it
        # One run for all that record none, even where their paths do not show that they belong together.
        known = found.origin if found.has_run_id else Origin(self.state.run, seed, Branch(**self.state.branch))
        checkpoint = replace(found, run=known.run, training_seed=seed, branch=replace(known.branch, recipe=recipe))
        return replace(plan, configs={checkpoint: config}, keeps_units=self.state.keeps_units), checkpoint

    @staticmethod
    def _key(checkpoint: files.Checkpoint) -> str:
        return f"{checkpoint.branch.id or checkpoint.run} {checkpoint.step}"

    def _draw(self, scorer: CheckpointScorer, scored: Scored) -> None:
        logs, result = log_folder(self._run), scored.result
        for part, evaluation, file in (
            (replace(result, episodes=[]), None, SCORES_FILE),
            (replace(result, scores={}, sampled_chunks={}, details={}), scored.evaluation, EPISODES_FILE),
        ):
            # Where training draws these curves too, ours stand apart: TensorBoard would drop its later points.
            is_apart = (logs / file).exists()
            prefix = "watch/" * is_apart + result.prefix
            scorer.writer.add_curves(part, evaluation, scored.checkpoint.curve_step, logs, prefix, bands=not is_apart)

    def _competes(self, scorer: CheckpointScorer, checkpoint: files.Checkpoint, measure: str) -> bool:
        """Whether a checkpoint may become the best, which is always of the latest run, and scored as this one was."""
        best, file = self.state.best, self._folder / BEST_NAME
        started = checkpoint.branch.started if checkpoint.has_run_id else 0
        is_other = best and (best.get("run") != checkpoint.run or best.get("measure", measure) != measure)
        if best and is_other and started != best.get("started", 0):
            if started < best.get("started", 0):
                return False
            if "run" in best or "" not in checkpoint.branch.ancestors:  # or else it resumes a run of format 1
                best = self.state.best = None
        if not best and file.exists():
            set_aside(file)
        elif best and file.exists() and not self._has_scored:  # the code or the data may have changed since
            plan, kept = self._plan(file, self._folder / best["origin"])
            kept = kept if kept.has_run_id else replace(kept, branch=Branch(**best.get("branch", {})))
            again = replace(scorer.score(plan, kept, self._folder / best["origin"]).result, name=None)
            best["value"] = again.monitor_values.get(best["monitor"], best["value"])
        return True

    def _check_unchanged(self, settings: dict) -> None:
        unlike = differences(settings, self.state.settings or {})
        if self.state.keeps_units and settings.get("callback", {}).get("action_scale") == "auto":
            unlike.pop("callback.action_scale", None)
        if self.state.weights and unlike:
            raise InputError(
                f"{self._folder} was watched in another way, and the scores could not be compared: "
                f"{'; '.join(unlike.values())}. Give the earlier options, or another --output."
            )

    def _scorer_for(self, plan: Plan, checkpoint: files.Checkpoint, monitor: str) -> tuple[CheckpointScorer, str]:
        """The scorer for a checkpoint's own config, and a digest of what it measures."""
        if plan.rollouts and monitor.startswith("rollout/"):
            check_choice("key to monitor", monitor, _monitorable(Result().modes_of(rollout_keys(plan.rollouts))))
        settings = plan.settings(checkpoint) | {"monitor": monitor, "load": getattr(plan.load, "__qualname__", None)}
        # A later branch has a config of its own, which may differ. The options of a restart may not.
        config = getattr(plan.configs[checkpoint].file, "name", None) if plan.config and plan.config.is_dir() else None
        if not self._has_scored and (config is None or config == (self.state.config or CONFIG_FILE)):
            self._check_unchanged(settings)
        self.state.settings, self.state.config = settings, config
        how = {key: value for key, value in settings.items() if key != "model"}
        if self._scorer is None or self._scorer[0] != how:
            self._stack.close()
            self._scorer = how, self._stack.enter_context(closing(CheckpointScorer(plan, self._folder)))
            self._scorer[1].writer.trends.append(partial(parting, monitor))
        of_the_key = {key: value for key, value in how.items() if key != "data" or not monitor.startswith("rollout/")}
        return self._scorer[1], files.digest_of([json.dumps(of_the_key, sort_keys=True).encode()])


def _monitorable(modes: Mapping[str, Mode]) -> dict[str, str]:
    return {key: mode for key, mode in modes.items() if mode and not key.endswith("/seconds")}
