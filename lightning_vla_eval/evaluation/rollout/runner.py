"""Plays a policy on a suite, with workers that stay warm between evaluations."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from loky import cpu_count

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.cautions import cautions_by_kind
from lightning_vla_eval.analysis.success import NO_FAIR_SCENE
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.inference import InferenceContext, isolate_rng, progress_bar, torch_threads
from lightning_vla_eval.evaluation.rollout.actor import Actor
from lightning_vla_eval.evaluation.rollout.cost import Cost, TimedAct
from lightning_vla_eval.evaluation.rollout.scheduler import RunningEpisode, Scheduler, share
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.evaluation.rollout.trials import ActionLog, Trials
from lightning_vla_eval.policy.protocol import Policy
from lightning_vla_eval.records.types import REFERENCE, Episode, as_stored
from lightning_vla_eval.sim.pool import WorkerPool
from lightning_vla_eval.sim.simulator import ActionSpace, Done, Job, Replay, Sources, Video
from lightning_vla_eval.sim.sources import source_files
from lightning_vla_eval.sim.worker import SimulatorError

_PROBE_CHUNKS = 3
Inspect = Callable[[Any], None] | None


@dataclass
class RolloutResult:
    """What :meth:`RolloutRunner.run` returns.

    Attributes:
        episodes: sorted by condition, task and episode.
        protocol: the settings that ran, with every default filled in.
        failures: each condition's first failed episode, and the actions that play it again.
    """

    episodes: list[Episode]
    protocol: dict[str, Any]
    failures: dict[str, tuple[Episode, Replay]]


class RolloutRunner:
    """Plays any number of policies on the same rollouts, with warm workers. Close it, or use it in a ``with`` block.

    Args:
        rollouts: what to play, by default on the ``"test"`` split.
        distributed: the processes that share the episodes; by default this one alone.

    Attributes:
        findings: the warnings about the actions' convention given so far, by kind. Clear it to be warned anew.
        cost: after :meth:`probe`, an estimate for one evaluation.

    Example:
        >>> from lightning_vla_eval import SamplerPolicy
        >>> from lightning_vla_eval.suites import Tabletop
        >>> idle = SamplerPolicy(lambda observation: torch.zeros(len(observation["task"]), 8, 2))
        >>> with RolloutRunner(Rollouts(Tabletop(), episodes=2, conditions=[], workers=0)) as runner:
        ...     [episode.outcome for episode in runner.run(idle).episodes]
        ['timeout', 'timeout']
    """

    def __init__(self, rollouts: Rollouts, distributed: DistributedContext | None = None) -> None:
        if not isinstance(rollouts, Rollouts):
            raise TypeError(f"Expected Rollouts(suite, ...), got {type(rollouts).__name__}.")
        self.rollouts, suite = rollouts.with_default_split("test"), rollouts.suite
        self._ranks = ranks = distributed or DistributedContext()
        self._by_task = suite.tasks_per_worker() is not None
        self._jobs = share(self.rollouts.jobs(), ranks.rank, ranks.size, self._by_task)
        self._max_batch = rollouts.max_batch or suite.default_max_batch
        cores = max(1, cpu_count() // ranks.per_machine)
        usual = suite.default_workers(cores)
        processes = min(usual if rollouts.workers is None else rollouts.workers, 2 * self._max_batch)
        self._simulators = min(2 * self._max_batch, max(processes, 1) * (suite.envs_per_worker or 2 * self._max_batch))
        self._pool = WorkerPool(suite, processes, rollouts.timeout or suite.default_timeout, ranks.rank * processes)
        # torch's idle threads spin on cores that the workers need. A CPU's last bits depend on the number of threads,
        # so it does not follow `workers`.
        self._threads = cores if "OMP_NUM_THREADS" in os.environ else max(1, cores - usual)
        self._axes = {condition.name: condition.axis for condition in suite.conditions}
        self._suites = {task.name: task.suite or suite.name for task in suite.tasks}
        self._trials = Trials(self._pool, self._simulators)
        self.cost: Cost | None = None
        self.findings: dict[str, str] = {}
        self._cautions: dict[str, str] = {}
        self._has_solved_starts = False
        #: The code of the policies that have passed the check for state, through a whole evaluation.
        self._stateless: set[object] = set()

    def __enter__(self) -> "RolloutRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers."""
        self._pool.close()

    def run(
        self,
        policy: Policy,
        context: InferenceContext | None = None,
        *,
        jobs: Sequence[Job] | None = None,
        on_episode: Callable[[Episode], object] = lambda _: None,
        inspect: Inspect = None,
    ) -> RolloutResult:
        """Play every episode. With several ranks, each plays its share and all get the whole result.

        Args:
            policy: what to play.
            context: the device and precision; by default those of the policy's weights.
            jobs: play these in place of ``rollouts.jobs()``.
            on_episode: is given each of this rank's episodes as it ends, and again if it then proves solved at reset.
            inspect: is shown the policy's first batch of observations.

        Raises:
            InputError: where every scene of the reference condition is solved at reset.
        """
        ranks, where = self._ranks, context or InferenceContext.of(policy)
        own = self._jobs if jobs is None else share(jobs, ranks.rank, ranks.size, self._by_task)

        def play_share() -> tuple[RolloutResult, dict[str, str], bool]:
            result, actions = RolloutResult([], {}, {}), ActionLog()
            with (
                self._scheduler(policy, where, inspect, actions) as (scheduler, actor),
                where.progress("Rollouts", len(own)) as advance,
            ):
                for running, end in scheduler.play(own):
                    result.episodes.append(episode := self._record(running, end))
                    on_episode(episode)
                    actions.note_end(running, end)
                    if episode.outcome in ("timeout", "failure"):
                        _keep_first(result.failures, [(episode, Replay(running.job, np.concatenate(running.chunks)))])
                    advance(1)
            self._stateless |= {_code_of(policy)} if own else set()
            ran: dict = {"execute": actor.execute, "history": actor.history, "max_batch": self._max_batch}
            ran |= {} if actor.ensemble is None else {"ensemble": actor.ensemble}
            ran |= {"workers": self._pool.processes, "timeout": float(self._pool.timeout)}
            result.protocol = self.rollouts.protocol() | as_stored(ran)
            self._has_solved_starts |= any(episode.outcome == "solved_at_reset" for episode in result.episodes)
            return result, actions.conventions(self._trials, is_whole=True), self._has_solved_starts

        (result, *others), findings, has_solved_starts = zip(*ranks.gather(play_share), strict=True)
        for part in others:
            result.episodes += part.episodes
            _keep_first(result.failures, part.failures.values())
        result.episodes.sort(key=lambda episode: episode.order)
        if any(has_solved_starts):
            self._set_aside_solved(result, own, on_episode)
        self._warn(self._cautions, cautions_by_kind(result.episodes))
        for found in findings:
            self._warn(self.findings, found)
        if ranks.rank == 0 and (errors := [episode for episode in result.episodes if episode.outcome == "error"]):
            warnings.warn(
                f"The simulator broke twice in {len(errors)} of {len(result.episodes)} episodes, which are left out of "
                f"the rates. The first was {errors[0].order}:\n{errors[0].detail}",
                stacklevel=2,
            )
        return result

    def probe(self, policy: Policy, context: InferenceContext, inspect: Inspect = None) -> None:
        """Start the workers, play the first few chunks, and start each condition, so that a mistake shows at once."""
        task = self.rollouts.suite.tasks[0].name
        firsts = {job.condition: job for job in reversed(self._jobs) if job.scene.task == task}
        jobs, actions = self._jobs[: max(2, self._pool.size)], ActionLog()
        with self._scheduler(policy, context, inspect, actions) as (scheduler, _):
            ends = [*replace(scheduler, act=(timed := TimedAct(scheduler.act))).play(jobs, _PROBE_CHUNKS)]
            ends += scheduler.play(list(firsts.values())[:-1], max_chunks=1)
            batch = math.ceil(min(self._simulators, len(self._jobs)) / 2)
            self.cost = timed.cost(self.rollouts, self._jobs, batch, self._pool.size)
        episodes = {running.job: self._record(running, end) for running, end in ends}
        # An untrained policy may leave a goal at once, so doing nothing is tried too.
        if any(episode.outcome == "solved_at_reset" for episode in episodes.values()) or self._trials.solved(jobs):
            self._has_solved_starts = True
            self._require_a_fair_scene()
        for each in ends:
            actions.note_end(*each)
        # The other cautions give counts, for which these episodes are too few.
        cautions = cautions_by_kind(list(episodes.values()))
        self._warn(self._cautions, {kind: text for kind, text in cautions.items() if kind == "non-finite"})
        self._warn(self.findings, actions.conventions(self._trials, is_whole=False))
        if broken := [(episode.job.condition, end) for episode, end in ends if isinstance(end, SimulatorError)]:
            warnings.warn(f"The simulator broke at the start, under {broken[0][0]}:\n{broken[0][1]}", stacklevel=2)

    def trace(
        self, policy: Policy, context: InferenceContext, jobs: Sequence[Job], follow: Mapping[Job, np.ndarray]
    ) -> list[tuple[Episode, np.ndarray]]:
        """Play these jobs in this process alone, and give each one's episode and the policy's chunks of actions.

        Where ``follow`` has a job's chunks, the simulator runs those in place of the policy's. Two traces then show the
        policy the same states, so that a difference in its last bits cannot grow.
        """
        given: dict[Job, dict[int, np.ndarray]] = {job: {} for job in jobs}
        with self._scheduler(policy, context, None) as (scheduler, _):

            def act(episodes: list[RunningEpisode]) -> np.ndarray:
                chunks = scheduler.act(episodes)
                for each, chunk in zip(episodes, chunks, strict=True):
                    number, earlier = len(each.chunks), follow.get(each.job, chunks[:0])
                    given[each.job][number] = chunk.copy()
                    if number < len(earlier) and earlier[number].shape == chunk.shape:
                        chunk[:] = earlier[number]
                return chunks

            ends = {each.job: self._record(each, end) for each, end in replace(scheduler, act=act).play(jobs)}
        return [(ends[job], np.array([*given[job].values()])) for job in jobs]

    def source_files(self) -> dict[str, Path]:
        """The user's own source files that this process or a worker has imported, by module."""
        files = source_files()
        with self._pool.in_use(), isolate_rng():
            for worker in range(self._pool.size):
                self._pool.send(worker, {0: Sources()})
                if not isinstance(answer := self._pool.receive(worker), SimulatorError):
                    files = cast(Sources, answer[0]).files | files
        return files

    def film(self, result: RolloutResult) -> Iterator[tuple[Episode, Video]]:
        """Replay each condition's first failure for the camera. A replay that ends differently is dropped."""
        failures, size = [result.failures[name] for name in sorted(result.failures)], self._pool.size
        for first in range(0, len(failures), size):
            group = failures[first : first + size]
            with self._pool.in_use(), isolate_rng():
                for worker, (_, replay) in enumerate(group):
                    self._pool.send(worker, {0: replay})
                answers = [self._pool.receive(worker) for worker in range(len(group))]
            for (episode, _), answer in zip(group, answers, strict=True):
                if isinstance(answer, SimulatorError):
                    raise answer
                video = cast(Video, answer[0])
                if video.done and (video.done.outcome, video.done.steps) == (episode.outcome, episode.steps):
                    yield episode, video

    def _warn(self, given: dict[str, str], found: Mapping[str, str]) -> None:
        """Warn on rank 0 of each kind of finding that is not among those ``given``, and add it to them."""
        for kind, message in found.items():
            if kind not in given:
                given[kind] = message
                if self._ranks.rank == 0:
                    warnings.warn(message, stacklevel=3)

    def _set_aside_solved(
        self, result: RolloutResult, own: Sequence[Job], on_episode: Callable[[Episode], object]
    ) -> None:
        """Try every scene for being solved at reset, so that those which count do not depend on the policy."""

        def screen_share() -> list[Episode]:
            known = {episode.order for episode in result.episodes if episode.outcome == "solved_at_reset"}
            jobs = [job for job in own if job.order not in known]
            found = [self._record(*each) for each in self._trials.solved(jobs)]
            for episode in found:
                on_episode(episode)
            return found

        solved = {episode.order: episode for part in self._ranks.gather(screen_share) for episode in part}
        result.episodes = [solved.get(episode.order, episode) for episode in result.episodes]
        result.failures = {name: kept for name, kept in result.failures.items() if kept[0].order not in solved}
        reference = [episode for episode in result.episodes if episode.condition == REFERENCE]
        if reference and all(episode.outcome == "solved_at_reset" for episode in reference):
            if len(reference) == self.rollouts.episode_count * len(self._suites):
                raise InputError(NO_FAIR_SCENE)
            self._ranks.gather(self._require_a_fair_scene)  # resumed work plays only a part

    def _require_a_fair_scene(self) -> None:
        jobs = [job for job in self.rollouts.jobs() if job.condition == REFERENCE]
        if len(self._trials.solved(jobs)) == len(jobs):
            raise InputError(NO_FAIR_SCENE)

    @contextmanager
    def _scheduler(
        self, policy: Policy, context: InferenceContext, inspect: Inspect, actions: ActionLog | None = None
    ) -> Iterator[tuple[Scheduler, Actor]]:
        def act(episodes: list[RunningEpisode]) -> np.ndarray:
            if actions:
                actions.follow(episodes)
            return actor.act(episodes, cast(ActionSpace, self._pool.action_space), infer)

        with self._pool.in_use(), context.evaluating(policy), torch_threads(self._threads):
            actor = Actor(policy, self.rollouts, context, inspect, _code_of(policy) not in self._stateless)
            with context.in_lockstep(actor.infer, self._ranks) as infer:
                yield Scheduler(self._pool, act, actor.history, self._simulators), actor
                actor.finish()

    def _record(self, running: RunningEpisode, end: Done | SimulatorError) -> Episode:
        (scene, condition), start = (running.job.scene, running.job.condition), running.observed.start
        which = self._suites[scene.task], condition, self._axes[condition], scene.task, scene.episode
        done = Done("error", 0, 0.0, str(end)) if isinstance(end, SimulatorError) else end
        return Episode(*which, start.instruction, scene=start.scene, max_steps=int(start.max_steps), **vars(done))

    @property
    def action_space(self) -> ActionSpace | None:
        """The bounds of the suite's actions, or None until a worker has started."""
        return self._pool.action_space


def _code_of(policy: Policy) -> object:
    """What the policies of one run's checkpoints have in common: their class, and the function that they adapt."""
    function = getattr(policy, "_head", getattr(policy, "_make", None))
    function = getattr(function, "func", function)
    return type(policy), getattr(function, "__code__", type(function))


def _keep_first(failures: dict[str, tuple[Episode, Replay]], offered: Iterable[tuple[Episode, Replay]]) -> None:
    for episode, replay in offered:
        if episode.condition not in failures or episode.order < failures[episode.condition][0].order:
            failures[episode.condition] = episode, replay


def run_rollouts(
    policy: Policy, rollouts: Rollouts, *, device: torch.device | str | None = None, progress: bool = True
) -> list[Episode]:
    """Play a policy once, with workers that end afterwards.

    Args:
        policy: what to play.
        rollouts: which episodes, by default on the ``"test"`` split.
        device: where observations go; by default that of the policy's weights.
        progress: show a bar.

    Returns:
        The episodes, sorted by condition, task and number.

    Example:
        >>> from lightning_vla_eval import SamplerPolicy
        >>> from lightning_vla_eval.suites import Tabletop
        >>> idle = SamplerPolicy(lambda observation: torch.zeros(len(observation["task"]), 8, 2))
        >>> run_rollouts(idle, Rollouts(Tabletop(), episodes=1, conditions=[], workers=0))[0].outcome
        'timeout'
    """
    given: dict = ({"device": torch.device(device)} if device else {}) | (
        {"progress": progress_bar} if progress else {}
    )
    with RolloutRunner(rollouts) as runner:
        return runner.run(policy, InferenceContext.of(policy, **given)).episodes
