"""Compares a checkpoint's scores with those that its run logged for the same step."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_vla_eval.analysis.gaps import mcnemar
from lightning_vla_eval.records import Episode, Evaluation, read_records, read_scores
from lightning_vla_eval.study.checkpoints import Checkpoint
from lightning_vla_eval.study.episode_cache import FOLDER_NAME

#: How far a held-out score may differ, as a share of its size. Another device rounds differently.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 2e-2
_LEVEL = 0.01
_ADVICE = (
    "The config, the data or the code may differ from training's, or training may have set something up that the "
    "checkpoint lacks, such as a callback's averaged weights."
)


class ReproductionWarning(UserWarning):
    """A checkpoint's scores are not those that training logged for it."""


class TrainingLogs:
    """Finds what training logged for a checkpoint: in the checkpoint itself, or in the records of a folder above it."""

    def __init__(self) -> None:
        self._read: dict[tuple[Callable, Path], Sequence[Any]] = {}

    def find(
        self, checkpoint: Checkpoint, name: str | None, config: Path | None
    ) -> tuple[dict[str, float], dict[str, Any], Evaluation | None]:
        """The held-out scores of the checkpoint's step, their protocol, and its rollouts. Any may be missing."""
        found = (self._records(read, checkpoint, _folders(checkpoint, config)) for read in (read_scores, _read_quietly))
        scores, played = (
            next((each for each in reversed(records) if each.key[1:] == (name, checkpoint.step)), None)
            for records in found
        )
        logged = checkpoint.logged if checkpoint.logged.get("scores") else vars(scores) if scores else {}
        return logged.get("scores", {}), logged.get("protocol", {}), played

    def scenes(self, checkpoint: Checkpoint, config: Path | None) -> set[tuple[str, str]]:
        """The task and fingerprint of each scene that the checkpoint's run played in training, or under a watcher."""
        folders = _folders(checkpoint, config)
        records = self._records(_read_quietly, checkpoint, [*folders, *(folder / "watch" for folder in folders)])
        return {(episode.task, episode.scene) for record in records for episode in record.episodes}

    def _records(self, read: Callable, checkpoint: Checkpoint, folders: list[Path]) -> list[Any]:
        """The records of the training that led to a checkpoint."""
        found = []
        for folder in folders:
            records = self._read.get((read, folder), [])
            # A running job may have added to the file.
            if not any(each.step >= checkpoint.step and each.branch.id == checkpoint.branch.id for each in records):
                with suppress(OSError, ValueError):
                    records = self._read[read, folder] = read(folder, replaced=True)
            if checkpoint.has_run_id:
                own = (each for each in records if each.run == checkpoint.run)
                found += [each for each in own if checkpoint.branch.passed_through(each.branch, each.step)]
            elif len({each.run for each in records}) == 1 and {folder, folder.parent} & {*checkpoint.folders}:
                found += [each for each in records if folder.name == "watch" or not each.branch.id]
        return found[::-1] if not checkpoint.branch.id else found  # in format 1, the nearest folder's are its own


def _folders(checkpoint: Checkpoint, config: Path | None) -> list[Path]:
    folders = [
        *checkpoint.folders,
        *checkpoint.path.resolve().parents[:4],
        *([config.resolve().parent] if config else []),
    ]
    # A folder with progress/ was written by a command, and not by training.
    return [folder for folder in dict.fromkeys(folders) if not (folder / FOLDER_NAME).is_dir()]


def _read_quietly(folder: Path, replaced: bool) -> list[Evaluation]:
    return read_records(folder, warn=lambda _: None, replaced=replaced)


def unlike_scores(logged: Mapping[str, float], scored: Mapping[str, float], precision: object) -> str | None:
    """Say which held-out score differs from the logged one, if any does."""
    tolerance = _HALF_PRECISION_TOLERANCE if "16" in str(precision) else _TOLERANCE
    # The other scores can be differences of large terms, so their last digits say little.
    for key in (
        key
        for key in logged
        if key.split("/")[1] in ("robust_action_error", "energy_score", "action_mse", "velocity_loss")
    ):
        before, now = logged[key], scored.get(key)
        if (
            now is not None
            and (math.isfinite(before) or math.isfinite(now))
            and not math.isclose(before, now, rel_tol=tolerance)
        ):
            return f"training logged {key} = {before:.4g}, but it scores {now:.4g} now. {_ADVICE}"
    return None


def unlike_episodes(logged: Sequence[Episode], played: Sequence[Episode]) -> str | None:
    """Say so where the same episodes end otherwise than logged, and more of them than rounding explains."""
    now = {each.order: each.outcome == "success" for each in played if each.is_trial}
    pairs = [
        (each.outcome == "success", now[each.order]) for each in logged if each.outcome != "error" and each.order in now
    ]
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    # Other batches change a network's last bits, which turns a few outcomes either way.
    if mcnemar(lost, gained) >= _LEVEL and abs(lost - gained) < max(3, 0.7 * len(pairs)):
        return None
    before, after = (sum(side) for side in zip(*pairs, strict=True))
    return f"training logged {before} successes in {len(pairs)} episodes, but the same ones give {after} now. {_ADVICE}"
