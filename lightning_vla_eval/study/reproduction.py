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
    ) -> tuple[dict[str, float], Evaluation | None]:
        """The held-out scores and the rollouts of the checkpoint's step. Either may be missing."""
        folders = [*checkpoint.path.resolve().parents[:4], *([config.resolve().parent] if config else [])]
        # A folder with progress/ was written by a command, and not by training.
        folders = [folder for folder in folders if not (folder / FOLDER_NAME).is_dir()]
        scores, played = (self._record(read, folders, checkpoint, name) for read in (read_scores, _read_quietly))
        return checkpoint.logged_scores or (scores.scores if scores else {}), played

    def _record(self, read: Callable, folders: list[Path], checkpoint: Checkpoint, name: str | None) -> Any:
        for folder in folders:
            records = self._read.get((read, folder), [])
            if all(each.step < checkpoint.step for each in records):  # a running job may have added to the file
                with suppress(OSError, ValueError):
                    records = self._read[read, folder] = read(folder)
            # A checkpoint of weights alone holds no run's id, so it is taken for that of a folder with one run.
            is_only_run = (
                not checkpoint.has_run_id and len({each.run for each in records}) == 1 and folder in folders[:2]
            )
            for record in records:
                if record.key[1:] == (name, checkpoint.step) and (record.run == checkpoint.run or is_only_run):
                    return record
        return None


def _read_quietly(folder: Path) -> list[Evaluation]:
    return read_records(folder, warn=lambda _: None)


def unlike_scores(logged: Mapping[str, float], scored: Mapping[str, float], precision: object) -> str | None:
    """Say which held-out score differs from the logged one, if any does."""
    tolerance = _HALF_PRECISION_TOLERANCE if "16" in str(precision) else _TOLERANCE
    # The other scores can be differences of large terms, so their last digits say little.
    for key in (key for key in logged if key.split("/")[1] in ("energy_score", "action_mse", "velocity_loss")):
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
    now = {each.order: each.outcome == "success" for each in played if each.outcome != "error"}
    pairs = [
        (each.outcome == "success", now[each.order]) for each in logged if each.outcome != "error" and each.order in now
    ]
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    # Other batches change a network's last bits, which turns a few outcomes either way.
    if mcnemar(lost, gained) >= _LEVEL and abs(lost - gained) < max(3, 0.7 * len(pairs)):
        return None
    before, after = (sum(side) for side in zip(*pairs, strict=True))
    return f"training logged {before} successes in {len(pairs)} episodes, but the same ones give {after} now. {_ADVICE}"
