"""``progress/``: keeps each episode as it ends, so that stopped work goes on where it was."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_vla_eval._arguments import InputError, is_a
from lightning_vla_eval.records.files import FORMAT_VERSION
from lightning_vla_eval.records.lines import append_lines, read_lines
from lightning_vla_eval.records.runs import new_id
from lightning_vla_eval.records.types import Episode
from lightning_vla_eval.sim.simulator import Job
from lightning_vla_eval.study import behaviour
from lightning_vla_eval.study.behaviour import Tracer
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of, weights_digest
from lightning_vla_eval.study.plan import Plan

FOLDER_NAME = "progress"
#: What format 1's first line says in the same way as today's identity.
_OF_FORMAT_1 = ("model", "data", "trainer", "the suite's settings", "conditions", "tasks", "split", "seed", "execute")
_REPLAYED_OF_FORMAT_1 = 24


class _File(NamedTuple):
    """One rank's stored episodes, under a heading that says what was evaluated and how it behaved."""

    heading: dict[str, Any]
    episodes: list[Episode]
    changed: float


class EpisodeCache:
    """One checkpoint's episodes under one protocol. Stored ones are taken up only once they are shown to still hold.

    Episodes that no longer hold stay in their files, and new files are begun. The ranks pool what they find, so they
    need not share a disk. Every rank must make the same calls.

    Attributes:
        taken_up: the ``order`` of each episode that an earlier call had played.
        outdated: why stored episodes of these settings were not taken up, if there were any.
    """

    def __init__(self, output: Path, plan: Plan, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._plan, self._folder = checkpoint, plan, output / FOLDER_NAME
        self.outdated: str | None = None
        self.taken_up: set[tuple[str, str, int]] = set()
        self._heading: dict[str, Any] = {}
        self._episodes: dict[tuple[str, str, int], Episode] = {}

    @property
    def execute(self) -> int | None:
        """How many actions of a chunk run, which is known only once the policy has acted."""
        return next((len(each["actions"][0]) for each in self._heading["trace"] if each["actions"]), None)

    def open(self, trace: Tracer, source_files: Callable[[], dict[str, Path]]) -> None:
        """Take up the stored episodes that this policy and simulator would give again. Later calls do nothing."""
        if self._heading:
            return
        ranks, checkpoint, self._source_files = self._plan.team, self.checkpoint, source_files
        # Format 1 named its files by run and step.
        stems = checkpoint.digest, f"{digest_of([checkpoint.run.encode()])}-{checkpoint.step}"

        def read_all() -> list[_File]:
            # Each reads its own files, and the first on each machine also those of ranks that are elsewhere or gone.
            paths = [path for stem in stems for path in sorted(self._folder.glob(f"{stem}.*jsonl"))]
            own = (path for path in paths if not ranks.local_rank or path.name.endswith(f".{ranks.rank}.jsonl"))
            return [file for path in own if (file := self._read(path))]

        files = [file for found in ranks.gather(read_all) for file in found]
        self._heading, episodes, migrated, self.outdated = ranks.on_rank_zero(lambda: self._choose(files, trace))
        self._path = self._folder / f"{checkpoint.digest}.{self._heading['id']}.{ranks.rank}.jsonl"
        self._has_heading = self._path.exists() and self._read(self._path) is not None
        # Once one scene proves solved at reset, all are tried for it, which a stopped command may not have finished.
        if all(episode.outcome != "solved_at_reset" for episode in episodes):
            self.update([*episodes, *migrated])
        self.taken_up = {key for key, episode in self._episodes.items() if episode.outcome != "error"}
        if migrated and not ranks.rank:
            self.append(*migrated)

    def append(self, *episodes: Episode) -> None:
        """Store episodes that this rank has played."""
        append_lines(self._path, [*([] if self._has_heading else [self._heading]), *map(vars, episodes)])
        self._has_heading = True

    def update(self, episodes: Iterable[Episode]) -> None:
        """Take note of episodes that any rank has played."""
        for episode in episodes:
            if episode.outcome != "error" or episode.order not in self._episodes:
                self._episodes[episode.order] = episode

    def episodes(self, jobs: Sequence[Job]) -> list[Episode]:
        """Those of the jobs that have been played, in order."""
        return [self._episodes[key] for key in sorted(job.order for job in jobs) if key in self._episodes]

    def missing(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs still to play, and those whose simulator broke."""
        played = {episode.order for episode in self.episodes(jobs) if episode.outcome != "error"}
        return [job for job in jobs if job.order not in played]

    def _choose(self, files: list[_File], trace: Tracer) -> tuple[dict, list[Episode], list[Episode], str | None]:
        """The heading to go on under, its episodes, those to take over from format 1, and why others do not hold."""
        identity, rollouts, causes = self._plan.identity(self.checkpoint), self._plan.required_rollouts(), []
        headings = {file.heading["id"]: file.heading for file in files if file.heading.get("identity") == identity}
        for heading in sorted(headings.values(), key=lambda heading: -heading["made"]):
            stored = [(Episode(**each["episode"]), np.array(each["actions"])) for each in heading["trace"]]
            # The trace comes first, as it makes the policy import all that it needs.
            unlike = behaviour.unlike_trace(stored, rollouts, trace, repeats=not self.checkpoint.is_served)
            if not (cause := unlike or self._edited(heading["sources"])):
                episodes = [e for file in files if file.heading.get("id") == heading["id"] for e in file.episodes]
                return heading, episodes, [], None
            causes.append(cause)
        heading = self._new_heading(identity, trace)
        if causes:
            return heading, [], [], causes[0]
        old = [file for file in files if self._is_of_format_1(file.heading, identity)]
        if old and (cause := self._unlike_format_1(old, trace)):
            return heading, [], [], cause
        return heading, [], [e for file in old for e in file.episodes if e.steps > 1], None

    def _new_heading(self, identity: dict[str, Any], trace: Tracer) -> dict[str, Any]:
        played = trace(behaviour.jobs_to_trace(self._plan.required_rollouts()), {})
        traced = [{"episode": vars(episode), "actions": chunks.tolist()} for episode, chunks in played]
        heading = {"format_version": FORMAT_VERSION, "id": new_id(), "made": time.time(), "identity": identity}
        return heading | {"sources": self._source_digests(), "trace": traced}

    def _is_of_format_1(self, heading: dict[str, Any], identity: dict[str, Any]) -> bool:
        if "id" in heading or any(heading.get(key) != identity[key] for key in _OF_FORMAT_1):
            return False
        if is_a(self._plan.required_rollouts().suite, "GymSuite"):  # its actions were clipped
            return False
        digest = heading.get("the checkpoint's digest")  # a watcher stored that of the weights
        return digest == self.checkpoint.digest or digest == weights_digest(self.checkpoint.path)

    def _unlike_format_1(self, files: list[_File], trace: Tracer) -> str | None:
        """Format 1 holds no actions, so some of its episodes are played again from their start."""
        episodes = [episode for file in files for episode in file.episodes if episode.outcome != "error"]
        sample = {
            behaviour.job_of(e, self._plan.required_rollouts()): e
            for e in episodes[:: len(episodes) // _REPLAYED_OF_FORMAT_1 + 1]
        }
        if not all(map(behaviour.ends_alike, sample.values(), (episode for episode, _ in trace(list(sample), {})))):
            return "some of them end otherwise now"
        since = min(file.changed for file in files)
        edited = (file for file in self._source_files().values() if file.stat().st_mtime > since)
        return next((f"{file} has been edited" for file in edited), None)

    def _source_digests(self) -> dict[str, str]:
        return {name: digest_of([file.read_bytes()]) for name, file in self._source_files().items()}

    def _edited(self, stored: dict[str, str]) -> str | None:
        """An edit may change only episodes that no trace holds."""
        edited = (name for name, digest in self._source_digests().items() if stored.get(name, digest) != digest)
        return next((f"{self._source_files()[name]} has been edited" for name in edited), None)

    def _read(self, path: Path) -> _File | None:
        try:
            lines = [line for _, line in read_lines(path)]
            return (
                _File(dict(lines[0]), [Episode(**line) for line in lines[1:]], path.stat().st_mtime) if lines else None
            )
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Remove it to evaluate {self.checkpoint.path} anew.") from None
