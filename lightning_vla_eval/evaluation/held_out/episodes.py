"""Follows the policy along whole held-out episodes, and asks whether it starts to move from their first frames."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval.evaluation.held_out.errors import as_chunks
from lightning_vla_eval.evaluation.held_out.examples import Labels, joined_labels
from lightning_vla_eval.evaluation.held_out.scoring import MOST_HELD_VALUES
from lightning_vla_eval.records.details import Trace

_TRACED_EPISODES, _MOST_FIRST_FRAMES = 2, 32
_KEPT_SAMPLES, _TRACED_SAMPLES, _TRACED_DIMENSIONS = 8, 4, 16
_MOST_TRACED_STEPS = 1024
#: The demonstrator counts as moving from this share of a usual chunk's drift on.
_LEAST_MOTION = 0.1
#: Actions that change by less than this many standard deviations in a step are positions, or velocities that ramp up.
_SMOOTH = 0.15


class Chunk(NamedTuple):
    """One example's target, followed by its samples: ``(1 + S, H, A)``, with NaN where masked."""

    episode: Hashable
    frame: int
    values: np.ndarray


class ChunkCollector:
    """Keeps the first episodes' first frames, and all of the very first episodes, in whatever order they come."""

    def __init__(self) -> None:
        self._held: list[tuple[Sequence[Any], Labels]] = []
        self._held_values, self._chunks = 0, list[Chunk]()

    def add(self, tensors: Sequence[Any], labels: Labels) -> None:
        """Take a batch, as ``Scorer.add`` does. Batches wait, since reading their labels makes the host wait."""
        if labels.episodes is not None and labels.frames is not None:
            self._held.append((tensors[:3], labels))
            self._held_values += tensors[0].numel()
            if self._held_values > MOST_HELD_VALUES:
                self.chunks()

    def chunks(self) -> list[Chunk]:
        """Those that are kept of all that were added."""
        if self._held:
            labels = joined_labels([labels for _, labels in self._held])
            places = [*zip(labels.episodes, labels.frames, strict=True)]
            wanted, start = _wanted([*places, *(chunk[:2] for chunk in self._chunks)]), 0
            self._chunks = [chunk for chunk in self._chunks if chunk[:2] in wanted]
            for tensors, batch in self._held:
                own, start = places[start : start + len(batch.keys)], start + len(batch.keys)
                if rows := [row for row, place in enumerate(own) if place in wanted]:
                    values = _with_target(*(None if each is None else each[rows] for each in tensors))
                    self._chunks += [Chunk(*own[row], each) for row, each in zip(rows, values, strict=True)]
            self._held, self._held_values = [], 0
        return self._chunks


def _with_target(samples: Any, target: Any, mask: Tensor | None) -> np.ndarray:
    both = torch.cat([target[:, None].float(), samples[:, :_KEPT_SAMPLES].float()], dim=1)
    return as_chunks(both if mask is None else both.where(mask[:, None], math.nan), 2).cpu().numpy()


def _first(episodes: Iterable[Hashable], count: int) -> list[Hashable]:
    return sorted({*episodes}, key=lambda label: (0, label) if isinstance(label, Real) else (1, str(label)))[:count]


def _wanted(places: Sequence[tuple[Hashable, int]]) -> set[tuple[Hashable, int]]:
    traced = _first((episode for episode, _ in places), _TRACED_EPISODES)
    starts = _first((episode for episode, frame in places if frame == 0), _MOST_FIRST_FRAMES)
    return {place for place in places if place[0] in traced} | {(episode, 0) for episode in starts}


def missing_indices(labels: Labels, steps: int) -> set[int]:
    """Where an indexed dataset should hold the chunks that a subset lacks, if it holds each episode in order.

    They add at most a fifth to a subset of 64 examples, and under 5% to one of 2,048. A wrong guess does no harm, since
    each example says which frame it is.

    Args:
        labels: the subset's, whose keys are indices.
        steps: in a chunk.
    """
    most, frames, starts = (
        min(_MOST_FIRST_FRAMES, max(4, len(labels.keys) // 16)),
        defaultdict(list),
        dict[Hashable, int](),
    )
    for key, episode, frame in sorted(
        zip(labels.keys, labels.episodes, labels.frames, strict=True), key=lambda row: row[0]
    ):
        frames[episode].append(frame)
        starts.setdefault(episode, key - int(frame))
    wanted = {starts[episode] for episode in _first(starts, most)}
    for episode in _first(starts, _TRACED_EPISODES):
        start, last, count = starts[episode], int(max(frames[episode])), len(frames[episode])
        # Episodes that the subset has missed may lie before the next start that is known.
        length = min(
            [(last + 1) * (count + 5) // count, *(each - start for each in starts.values() if each > start + last)]
        )
        wanted.update(range(start, start + length, max(steps, math.ceil(length / most))))
    return wanted - {*labels.keys}


def follow_episodes(chunks: Sequence[Chunk], scale: Sequence[float]) -> dict[str, Any]:
    """The fields of a ``HeldOutDetail`` that come from all ranks' chunks."""
    wanted = _wanted([chunk[:2] for chunk in chunks])
    chunks = sorted((chunk for chunk in chunks if chunk[:2] in wanted), key=lambda chunk: chunk.frame)
    if len({chunk.values.shape for chunk in chunks}) != 1:
        return {}
    episodes = _first((chunk.episode for chunk in chunks), _TRACED_EPISODES)
    traces = [_trace([chunk for chunk in chunks if chunk.episode == episode]) for episode in episodes]
    values, is_first = np.array([chunk.values for chunk in chunks], float), [chunk.frame == 0 for chunk in chunks]
    values /= np.resize(scale, values.shape[-1])
    starts = _starts(values[is_first], values[:, 0]) if any(is_first) and values.shape[2] > 1 else {}
    return starts | {"traces": traces}


def _trace(chunks: Sequence[Chunk]) -> Trace:
    """Chunks that do not overlap, from the episode's start on."""
    steps, kept = chunks[0].values.shape[1], [chunks[0]]
    stride = max(steps, math.ceil((chunks[-1].frame + 1) * steps / _MOST_TRACED_STEPS))
    for chunk in chunks:
        kept += [chunk] if chunk.frame >= kept[-1].frame + stride else []
    values = np.array([chunk.values[: 1 + _TRACED_SAMPLES, :, :_TRACED_DIMENSIONS] for chunk in kept])
    return Trace(str(kept[0].episode), np.array([int(chunk.frame) for chunk in kept]), values[:, 1:], values[:, 0])


def _starts(firsts: np.ndarray, demonstrated: np.ndarray) -> dict[str, Any]:
    """How often the policy starts to move. Values are in standard deviations.

    Rest is the first action held where actions are positions, and zero where they are velocities. The data does not say
    which they are, so a sample stays at rest where it is less than half as far from either as the demonstration is.

    Args:
        firsts: the first frames' ``(N, 1 + S, H, A)``.
        demonstrated: ``(M, H, A)``, from along whole episodes.
    """
    counted, target = np.isfinite(firsts[:, :1]), firsts[:, 0]
    held, drifts = np.broadcast_to(target[:, :1], target.shape), _drift(firsts, counted)
    moving = drifts[:, 0] > max(_LEAST_MOTION * _drift(demonstrated, np.isfinite(demonstrated)).mean(), 1e-6)
    # A gripper that no demonstrator touches at the start rests where it is.
    is_touched = np.nan_to_num(target - target[:1, :1]).any(axis=(0, 1))
    stays = ~np.isfinite(drifts)
    for rest in (held, np.where(is_touched, 0, held)):
        distances = np.linalg.norm(np.where(counted, firsts - rest[:, None], 0), axis=(2, 3))
        stays |= distances < distances[:, :1] / 2
    # A policy may also hold a pose that is a little off. Among rough velocities, a steady one is no sign of rest.
    changes = np.abs(np.diff(demonstrated, axis=1))
    if np.nansum(changes) < _SMOOTH * np.isfinite(changes).sum():
        stays |= drifts < drifts[:, :1] / 2
    rate = float(1 - stays[moving, 1:].mean()) if moving.any() else None
    return {"first_frames": len(firsts), "moving": int(moving.sum()), "start_rate": rate}


def _drift(chunks: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The size of each ``(H, A)`` chunk's linear trend over the steps that count, to which jitter adds little."""
    time = np.arange(chunks.shape[-2])[:, None] * counted
    time = (time - time.sum(axis=-2, keepdims=True) / counted.sum(axis=-2, keepdims=True).clip(1)) * counted
    with np.errstate(invalid="ignore", over="ignore"):
        trends = (np.where(counted, chunks, 0) * time).sum(axis=-2) / np.linalg.norm(time, axis=-2).clip(0.5)
        return np.linalg.norm(trends, axis=-1)
