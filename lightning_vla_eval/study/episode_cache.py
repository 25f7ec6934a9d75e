"""``progress/``: keeps each episode as it ends, so that stopped work goes on where it was."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records.files import append_lines, read_lines
from lightning_vla_eval.records.types import Episode, differences
from lightning_vla_eval.sim.simulator import Job
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of
from lightning_vla_eval.study.plan import Plan

FOLDER_NAME = "progress"


class EpisodeCache:
    """One checkpoint's files, one for each rank: a line on what was evaluated and how, then a line for each episode.

    The ranks pool what they find, so they need not share a disk. Every rank must make the same calls.

    Args:
        overwrite: drop results of other weights or another protocol. Without it they raise a ``ValueError``.

    Attributes:
        is_begun: whether the folder held results of this very evaluation already.
    """

    def __init__(self, output: Path, plan: Plan, checkpoint: Checkpoint, overwrite: bool = False) -> None:
        self.checkpoint, self._identity, self._output, ranks = checkpoint, plan.identity(checkpoint), output, plan.team
        # A digest, since the run's id comes from a file.
        stem = f"{digest_of([checkpoint.run.encode()])}-{checkpoint.step}"
        self._path, self._has_heading = output / FOLDER_NAME / f"{stem}.{ranks.rank}.jsonl", False

        def read_all() -> list[list[Episode]]:
            # Each reads its own file, and the first on each machine also those of ranks that are elsewhere or gone.
            files = sorted(self._path.parent.glob(self._path.name if ranks.local_rank else f"{stem}.*jsonl"))
            return [episodes for file in files if (episodes := self._read(file, overwrite)) is not None]

        found = [episodes for files in ranks.gather(read_all) for episodes in files]
        self.is_begun = bool(found)
        self._episodes: dict[tuple[str, str, int], Episode] = {}
        self.update(episode for episodes in found for episode in episodes)

    def append(self, *episodes: Episode) -> None:
        """Store episodes. The first call writes the heading, after which other work on this checkpoint is refused."""
        append_lines(self._path, [*([] if self._has_heading else [self._identity]), *map(vars, episodes)])
        self._has_heading = True

    def update(self, episodes: Iterable[Episode]) -> None:
        """Take note of episodes that any rank has played."""
        for episode in episodes:
            if episode.outcome != "error" or episode.order not in self._episodes:
                self._episodes[episode.order] = episode

    def episodes(self, jobs: Sequence[Job]) -> list[Episode]:
        """Those of the jobs that have been played, in order."""
        return [self._episodes[key] for key in sorted(map(_order, jobs)) if key in self._episodes]

    def missing(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs still to play, and those whose simulator broke."""
        played = {episode.order for episode in self.episodes(jobs) if episode.outcome != "error"}
        return [job for job in jobs if _order(job) not in played]

    def _read(self, file: Path, overwrite: bool) -> list[Episode] | None:
        try:
            lines = [line for _, line in read_lines(file)]
            episodes = [Episode(**line) for line in lines[1:]]
        except (ValueError, TypeError):
            raise InputError(f"{file} is damaged. Remove it to evaluate {self.checkpoint.path} anew.") from None
        if not lines:
            return None
        if not (unlike := differences(self._identity, _without_own_digests(lines[0], self._identity))):
            self._has_heading |= file == self._path
            return episodes
        if not overwrite:
            raise InputError(
                f"{self._output} holds other results for {self.checkpoint.path}: {'; '.join(unlike.values())}. "
                "They are neither reused nor replaced: give another --output."
            )
        file.unlink()
        return None


def _without_own_digests(stored: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
    """The first release stored a digest after the names of this package's own classes too."""
    names = {present.get("suite"), *present["code"]}

    def migrated(source: Any) -> Any:
        return name if (name := str(source).split(" ")[0]) in names else source

    return stored | {"code": list(map(migrated, stored.get("code", ()))), "suite": migrated(stored.get("suite"))}


def _order(job: Job) -> tuple[str, str, int]:
    return job.condition, job.scene.task, job.scene.episode
