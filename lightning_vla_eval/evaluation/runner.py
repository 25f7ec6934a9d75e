"""Plays a policy on a suite, with workers that stay warm between evaluations."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from loky import cpu_count

from lightning_vla_eval.evaluation.actor import Actor, warn_if_out_of_range
from lightning_vla_eval.evaluation.isolation import kept_generators, torch_threads
from lightning_vla_eval.evaluation.lockstep import in_step
from lightning_vla_eval.evaluation.loop import Finished, play_jobs
from lightning_vla_eval.evaluation.padding import Padding
from lightning_vla_eval.evaluation.placement import Placement
from lightning_vla_eval.evaluation.pool import WorkerPool
from lightning_vla_eval.evaluation.progress import Progress, no_progress, progress_bar
from lightning_vla_eval.evaluation.rollout_result import RolloutResult, describe
from lightning_vla_eval.evaluation.rollouts import Rollouts
from lightning_vla_eval.evaluation.schedule import Play, Slot, share, two_lanes
from lightning_vla_eval.evaluation.team import ALONE, Team
from lightning_vla_eval.policy.protocol import Policy, check_policy
from lightning_vla_eval.sim import Episode
from lightning_vla_eval.sim.messages import ActionSpace, Ended, Film, Job, Replay
from lightning_vla_eval.sim.worker import SimulatorError

_PROBE_CHUNKS = 3


class RolloutRunner:
    """Evaluates any number of policies on the same rollouts. Close it, or use it in a ``with`` block."""

    def __init__(self, rollouts: Rollouts, team: Team = ALONE) -> None:
        if not isinstance(rollouts, Rollouts):
            raise TypeError(f"Expected Rollouts(suite, ...), got {type(rollouts).__name__}.")
        self.rollouts = rollouts.with_default_split("test")
        suite = rollouts.suite
        self._team = team
        self._jobs = share(jobs := self.rollouts.jobs(), team.rank, team.size)
        self._max_batch = rollouts.max_batch or suite.default_max_batch
        # A max_batch that was meant as "no limit" must not be padded up to.
        self._full_batch = min(self._max_batch, max(len(jobs), suite.default_max_batch))
        self._cores = max(1, cpu_count() // team.per_machine)
        self._slot_count = max(1, min(2 * self._max_batch, len(self._jobs)))
        wanted = suite.default_workers(self._cores) if rollouts.workers is None else rollouts.workers
        processes = min(wanted, self._slot_count)
        if suite.envs_per_worker is not None:
            self._slot_count = min(self._slot_count, max(processes, 1) * suite.envs_per_worker)
        envs = math.ceil(self._slot_count / max(processes, 1))
        self._timeout = rollouts.timeout or suite.default_timeout
        self._pool = WorkerPool(suite, processes, envs, self._timeout, first_number=team.rank * processes)
        self._axes = {condition.name: condition.axis for condition in suite.conditions}
        self._suites = {task.name: task.suite or suite.name for task in suite.tasks}
        self._warned_of_range = False

    def __enter__(self) -> "RolloutRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def run(
        self,
        policy: Policy,
        placement: Placement | None = None,
        progress: Progress = no_progress,
        jobs: Sequence[Job] | None = None,
        on_episode: Callable[[Episode], object] = lambda _: None,
    ) -> RolloutResult:
        """Play every episode. In a team, each rank plays its share and all get the whole result.

        Args:
            jobs: play only this part of ``rollouts.jobs()``.
            on_episode: is given each of this rank's episodes as it ends.
        """
        own = self._jobs if jobs is None else share(jobs, self._team.rank, self._team.size)
        where = placement or Placement.of(policy)
        parts = self._team.gather(lambda: self._run_share(policy, where, progress, own, on_episode))
        result = RolloutResult.joined(parts)
        episodes = result.episodes
        if self._team.rank == 0 and (errors := [episode for episode in episodes if episode.outcome == "error"]):
            warnings.warn(
                f"The simulator broke twice in {len(errors)} of {len(episodes)} episodes, which are left out of the "
                f"rates. The first was {errors[0].order}:\n{errors[0].detail}",
                stacklevel=2,
            )
        return result

    def probe(self, policy: Policy, placement: Placement, inspect: Callable[[Any], None] | None = None) -> None:
        """Start the workers, play the first few chunks, and start each condition, so that a mistake shows at once."""
        task = self.rollouts.suite.tasks[0].name
        firsts = {job.condition: job for job in reversed(self._jobs) if job.scene.task == task}
        with self._acting(policy, placement, inspect) as (actor, act):

            def act_briefly(chunks: int, plays: list[Play]) -> np.ndarray:
                actions = act(plays)
                # Ends each episode through the ordinary path, as a non-finite action does.
                actions[[len(play.chunks) + 1 >= chunks for play in plays], 0] = np.nan
                return actions

            rounds = (self._jobs[: max(2, self._pool.size)], _PROBE_CHUNKS), (list(firsts.values())[:-1], 1)
            ends = [
                end for jobs, chunks in rounds for end in self._play(jobs, partial(act_briefly, chunks), actor.history)
            ]
        if broken := [(play.job.condition, end) for play, end in ends if isinstance(end, SimulatorError)]:
            warnings.warn(f"The simulator broke at the start, under {broken[0][0]}:\n{broken[0][1]}", stacklevel=2)

    def film(self, result: RolloutResult) -> Iterator[tuple[Episode, Film]]:
        """Replay each condition's first failure for the camera. A replay that ends differently is dropped."""
        failures, size = [result.failures[name] for name in sorted(result.failures)], self._pool.size
        for first in range(0, len(failures), size):
            group = failures[first : first + size]
            with self._using_pool(), kept_generators(torch.device("cpu")):
                for worker, (_, replay) in enumerate(group):
                    self._pool.send(worker, {0: replay})
                answers = [self._pool.receive(worker) for worker in range(len(group))]
            for (episode, _), answer in zip(group, answers, strict=True):
                if isinstance(answer, SimulatorError):
                    raise answer
                film = cast(Film, answer[0])
                if film.ended and (film.ended.outcome, film.ended.steps) == (episode.outcome, episode.steps):
                    yield episode, film

    def _run_share(
        self,
        policy: Policy,
        placement: Placement,
        progress: Progress,
        jobs: Sequence[Job],
        on_episode: Callable[[Episode], object],
    ) -> RolloutResult:
        result = RolloutResult()
        with self._acting(policy, placement) as (actor, act), progress("Rollouts", len(jobs)) as advance:
            for play, end in self._play(jobs, act, actor.history):
                episode = self._episode(play, end)
                result.episodes.append(episode)
                on_episode(episode)
                if episode.outcome in ("timeout", "failure"):
                    result.offer_failure(episode, Replay(play.job, np.concatenate(play.chunks)))
                advance(1)
        ran = {"execute": actor.execute, "history": actor.history, "max_batch": self._max_batch}
        result.protocol = describe(self.rollouts, ran | {"workers": self._pool.processes}, self._timeout)
        return result

    def _play(self, jobs: Sequence[Job], act: Callable[[list[Play]], np.ndarray], history: int) -> Iterator[Finished]:
        """Each job's final end. Jobs that a broken worker held run again, one to a worker, so each takes own blame."""
        suspects = []
        for play, end in play_jobs(jobs, self._lanes(self._slot_count), self._pool, act, history):
            if isinstance(end, SimulatorError):
                suspects.append(play.job)
            else:
                yield play, end
        fault = None
        for play, end in play_jobs(suspects, self._lanes(self._pool.size), self._pool, act, history):
            fault = end if isinstance(end, SimulatorError) else fault
            yield play, end
        if fault is not None:
            self._pool.require_a_start(fault)

    def _lanes(self, count: int) -> list[Sequence[Slot]]:
        size = self._pool.size
        return two_lanes([Slot(worker=index % size, env=index // size) for index in range(count)], self._max_batch)

    @contextmanager
    def _using_pool(self) -> Iterator[None]:
        self._pool.refresh()
        try:
            yield
        except BaseException:
            self._pool.close(wait=False)  # replies are still on their way, and nobody will read them
            raise

    @contextmanager
    def _acting(
        self, policy: Policy, placement: Placement, inspect: Callable[[Any], None] | None = None
    ) -> Iterator[tuple[Actor, Callable[[list[Play]], np.ndarray]]]:
        check_policy(policy)
        padding = Padding(self._full_batch) if placement.networks and self._full_batch > 1 else None
        actor = Actor(policy, self.rollouts, placement, inspect, padding)

        def act(plays: list[Play]) -> np.ndarray:
            space = cast(ActionSpace, self._pool.action_space)
            actions = actor.act(plays, space, infer)
            if not self._warned_of_range and not plays[0].chunks:
                self._warned_of_range = warn_if_out_of_range(actions, space)
            return actions

        # torch's idle threads spin, on cores that the workers need.
        threads = max(1, self._cores - self._pool.processes)
        with (
            self._using_pool(),
            placement.evaluating(policy),
            torch_threads(threads),
            in_step(actor.infer, self._team, placement) as infer,
        ):
            yield actor, act

    def _episode(self, play: Play, end: Ended | SimulatorError) -> Episode:
        job, start = play.job, play.start
        if isinstance(end, SimulatorError):
            end = Ended("error", 0, 0.0, str(end))
        return Episode(
            suite=self._suites[job.scene.task],
            condition=job.condition,
            axis=self._axes[job.condition],
            task=job.scene.task,
            episode=job.scene.episode,
            instruction=start.instruction,
            scene=start.scene,
            max_steps=int(start.max_steps),
            **vars(end),
        )


def run_rollouts(
    policy: Policy, rollouts: Rollouts, *, device: torch.device | str | None = None, progress: bool = True
) -> list[Episode]:
    """Play a policy, by default on the ``"test"`` split. The result is sorted by condition, task and episode.

    Observations go to ``device``, by default that of the policy's weights.
    """
    with RolloutRunner(rollouts) as runner:
        return runner.run(policy, Placement.of(policy, device), progress_bar if progress else no_progress).episodes
