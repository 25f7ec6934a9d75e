"""What a held-out pass found besides its scores: each episode's part in them, and where the error lies."""

import hashlib
import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_vla_eval.records.lines import replacing

TRACES_FOLDER = "traces"


class Trace(NamedTuple):
    """Chunks along one held-out episode, in the data's units, with NaN where they are masked.

    Attributes:
        frames: ``(N,)``: the frame at which each chunk begins.
        samples, target: ``(N, S, H, A)`` and ``(N, H, A)``.
    """

    episode: str
    frames: np.ndarray
    samples: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class HeldOutDetail:
    """The details of one pass over one loader. What the data does not allow is empty, and what is not finite is None.

    Attributes:
        examples: a digest of the examples. Two passes can be paired only where it is the same.
        counts: how many examples each episode has. Past 200 episodes, several share an entry.
        by_episode: for each score, its value on each of those. Their mean, weighted by ``counts``, is the score.
        by_dimension, by_step, by_phase: the samples' mean absolute error in the scores' scale, for each action
            dimension, each step of the chunk, and each fifth of an episode.
        first_frames: how many episodes' first frames were sampled.
        moving: in how many of them the demonstrated actions change within the chunk.
        start_rate: the share of the samples there that do not stay at rest.
        traces: a few whole episodes. A record that was read has ``trace_file`` in their place.
    """

    examples: str = ""
    counts: list[int] = field(default_factory=list)
    by_episode: dict[str, list[float | None]] = field(default_factory=dict)
    by_dimension: list[float | None] = field(default_factory=list)
    by_step: list[float | None] = field(default_factory=list)
    by_phase: list[float | None] = field(default_factory=list)
    first_frames: int = 0
    moving: int = 0
    start_rate: float | None = None
    traces: list[Trace] = field(default_factory=list, compare=False, repr=False)
    trace_file: Path | None = field(default=None, compare=False)

    def stored(self, folder: Path, step: int) -> dict:
        """Write the traces into a run's folder, and give the rest as JSON values."""
        values = {name: value for name, value in vars(self).items() if name not in ("traces", "trace_file")}
        if not self.traces:
            return values
        arrays = {
            f"{name}_{at}": part for at, trace in enumerate(self.traces) for name, part in trace._asdict().items()
        }
        np.savez(content := io.BytesIO(), **arrays)
        name = f"step_{int(step)}-{hashlib.sha256(content.getvalue()).hexdigest()[:12]}.npz"
        (folder / TRACES_FOLDER).mkdir(parents=True, exist_ok=True)
        with replacing(folder / TRACES_FOLDER / name) as file:
            file.write(content.getvalue())
        return values | {"trace_file": name}

    @classmethod
    def parsed(cls, values: dict, folder: Path) -> "HeldOutDetail":
        """The inverse of :meth:`stored`."""
        name = values.get("trace_file")
        return replace(cls(**values), trace_file=folder / TRACES_FOLDER / Path(name).name if name else None)

    def read_traces(self) -> list[Trace]:
        """The traces, from their file if need be. There are none where it has been removed."""
        if self.trace_file is None or not self.trace_file.exists():
            return self.traces
        with np.load(self.trace_file) as file:
            parts = ([file[f"{name}_{at}"] for name in Trace._fields] for at in range(len(file) // len(Trace._fields)))
            return [Trace(str(episode), *arrays) for episode, *arrays in parts]
