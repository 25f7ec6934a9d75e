"""Keeps each episode as it ends, so that stopped work goes on where it was."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_vla_eval.analysis.runs import differences
from lightning_vla_eval.evaluation import RolloutRunner
from lightning_vla_eval.evaluation.progress import no_progress, progress_bar
from lightning_vla_eval.evaluation.rollout_result import RolloutResult
from lightning_vla_eval.sim import Episode
from lightning_vla_eval.sim.files import append_line
from lightning_vla_eval.sim.messages import Job
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of
from lightning_vla_eval.study.loading import Loader
from lightning_vla_eval.study.plan import Plan

FOLDER_NAME = "progress"


class Journal:
    """One checkpoint's files, one for each rank: a line on what was evaluated and how, then a line for each episode.

    The ranks pool what they find, so they need not share a disk. Every rank must make the same calls.

    Args:
        overwrite: drop results of other weights or another protocol. Without it they raise a ``ValueError``.
    """

    def __init__(self, output: Path, plan: Plan, checkpoint: Checkpoint, overwrite: bool = False) -> None:
        self.plan, self.checkpoint, self._identity = plan, checkpoint, plan.identity(checkpoint)
        self._output, team = output, plan.team
        # A digest, since the run's id comes from a file.
        stem = f"{digest_of([checkpoint.run.encode()])}-{checkpoint.step}"
        self._path = output / FOLDER_NAME / f"{stem}.{team.rank}.jsonl"

        def read_all() -> list[list[Episode]]:
            # Each reads its own file, and the first on each machine also those of ranks that are elsewhere or gone.
            files = sorted(self._path.parent.glob(self._path.name if team.local_rank else f"{stem}.*jsonl"))
            return [episodes for file in files if (episodes := self._read(file, overwrite)) is not None]

        found = [episodes for files in team.gather(read_all) for episodes in files]
        self.is_begun, self._has_heading = bool(found), False
        self._episodes: dict[tuple[str, str, int], Episode] = {}
        self._note(episode for episodes in found for episode in episodes)

    def begin(self) -> None:
        """Call before the first result is stored, and no sooner: a false start must not claim the folder."""
        if not self._has_heading:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists() or b"\n" not in self._path.read_bytes():
                append_line(self._path, self._identity)
            self._has_heading = True

    def episodes(self, jobs: Sequence[Job]) -> list[Episode]:
        """Those of the jobs that have been played, in order."""
        return [self._episodes[key] for key in sorted(map(_order, jobs)) if key in self._episodes]

    def missing(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs still to play, and those whose simulator broke."""
        played = {episode.order for episode in self.episodes(jobs) if episode.outcome != "error"}
        return [job for job in jobs if _order(job) not in played]

    def play(self, jobs: Sequence[Job], loader: Loader, runner: RolloutRunner) -> RolloutResult:
        with loader.load(self.plan, self.checkpoint).policy() as (policy, placement):
            result = runner.run(
                policy, placement, no_progress if self.plan.team.rank else progress_bar, jobs, self._add
            )
        self._note(result.episodes)
        return result

    def _add(self, episode: Episode) -> None:
        self.begin()
        append_line(self._path, vars(episode))

    def _note(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            if episode.outcome != "error" or episode.order not in self._episodes:
                self._episodes[episode.order] = episode

    def _read(self, file: Path, overwrite: bool) -> list[Episode] | None:
        *lines, _ = file.read_bytes().split(b"\n")  # beyond the last line's end lies what a killed writer left
        if not lines:
            return None
        try:
            identity, *records = map(json.loads, lines)
            episodes = [Episode(**record) for record in records]
        except (ValueError, TypeError):
            raise ValueError(f"{file} is damaged. Remove it to evaluate {self.checkpoint.path} anew.") from None
        if not (unlike := differences(self._identity, identity)):
            return episodes
        if not overwrite:
            raise ValueError(
                f"{self._output} holds other results for {self.checkpoint.path}: {'; '.join(unlike.values())}. "
                "They are neither reused nor replaced: give another --output."
            )
        file.unlink()
        return None


def _order(job: Job) -> tuple[str, str, int]:
    return job.condition, job.scene.task, job.scene.episode
