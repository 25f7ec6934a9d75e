"""``held_out.jsonl``: one line for each held-out pass, beside the run's episode records."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

from lightning_vla_eval.sim.files import append_line

FORMAT_VERSION = 1
FILE_NAME = "held_out.jsonl"


@dataclass(frozen=True)
class HeldOutScores:
    """What one set of weights scored on held-out data. ``run``, ``name`` and ``step`` are as in ``Evaluation``.

    Attributes:
        scores: by logged key, less the callback's name, such as ``"val/energy_score"``. NaN marks a diverged policy.
    """

    run: str
    name: str | None
    step: int
    training_seed: int | None
    scores: dict[str, float]

    @property
    def key(self) -> tuple[str, str | None, int]:
        return self.run, self.name, self.step


def add_scores(folder: str | os.PathLike[str], record: HeldOutScores) -> None:
    """Append to the folder's ``held_out.jsonl``. After an ``OSError`` the call may be repeated."""
    # JSON has no NaN.
    scores = {key: float(score) if math.isfinite(score) else None for key, score in record.scores.items()}
    path = Path(folder) / FILE_NAME
    path.parent.mkdir(parents=True, exist_ok=True)
    append_line(path, {"format_version": FORMAT_VERSION, **vars(record), "scores": scores})


def read_scores(path: str | os.PathLike[str]) -> list[HeldOutScores]:
    """Read ``held_out.jsonl``, or the one in a run's folder, in step order. A step scored again replaces the old."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    found = {}
    for number, line in enumerate(file.read_bytes().splitlines(keepends=True), start=1):
        if not line.strip():
            continue
        try:
            record = _parse(line)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if not line.endswith(b"\n"):
                break  # its writer was killed, or is still at work
            raise ValueError(f"{file}, line {number}, is not a record of held-out scores: {error!r}") from None
        found[record.key] = record
    return sorted(found.values(), key=lambda record: record.step)


def _parse(line: bytes) -> HeldOutScores:
    record = json.loads(line)
    if record["format_version"] != FORMAT_VERSION:
        raise ValueError(f"expected format version {FORMAT_VERSION}, got {record['format_version']}")
    scores = {key: math.nan if score is None else float(score) for key, score in record["scores"].items()}
    return HeldOutScores(record["run"], record["name"], int(record["step"]), record["training_seed"], scores)
