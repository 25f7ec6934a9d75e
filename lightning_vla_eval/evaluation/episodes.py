"""Keeps held-out frames in held-out episodes: a frame's neighbours in training would flatter every score."""

import random
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_vla_eval.evaluation.tally import as_list

_BATCHES_HELD = 256


def split_by_episode(
    dataset: Any, episodes: Sequence[Hashable] | Tensor | np.ndarray | None = None, held_out: float = 0.1, seed: int = 0
) -> tuple[Subset, Subset]:
    """Split a data set into a training part and a held-out part that share no episode.

    Args:
        dataset: any indexed data set.
        episodes: each item's episode. By default its ``episode_index``, which a ``LeRobotDataset`` gives without
            decoding a frame.
        held_out: the share of the episodes to hold out. Each part gets at least one.
        seed: picks them.

    Example:
        >>> training, held_out = split_by_episode("aabbbcc", episodes=[0, 0, 1, 1, 1, 2, 2], held_out=0.3)
        >>> "".join(training), "".join(held_out)
        ('aacc', 'bbb')
    """
    if not 0 < held_out < 1:
        raise ValueError(f"held_out must be a share between 0 and 1, got {held_out!r}.")
    labels = as_list(_episode_column(dataset) if episodes is None else episodes)
    if len(labels) != len(dataset):
        raise ValueError(f"Expected an episode for each of the {len(dataset)} items, got {len(labels)}.")
    distinct = sorted(set(labels), key=str)
    if len(distinct) < 2:
        raise ValueError(f"A split needs at least 2 episodes, got {len(distinct)}.")
    count = min(max(round(held_out * len(distinct)), 1), len(distinct) - 1)
    chosen = set(random.Random(seed).sample(distinct, count))
    return (
        Subset(dataset, [index for index, label in enumerate(labels) if label not in chosen]),
        Subset(dataset, [index for index, label in enumerate(labels) if label in chosen]),
    )


def _episode_column(dataset: Any) -> list[int]:
    if hasattr(dataset, "hf_dataset"):
        return [int(value) for value in dataset.hf_dataset.with_format("numpy")["episode_index"][:]]
    if len(dataset) and not (isinstance(dataset[0], Mapping) and "episode_index" in dataset[0]):
        raise ValueError("The data set's items have no 'episode_index'. Pass episodes=, with one for each item.")
    return [int(dataset[index]["episode_index"]) for index in range(len(dataset))]


class TrainingEpisodes:
    """Collects the ``episode_index`` values of training batches, without making the host wait for each."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._held: list[Tensor] = []

    def add(self, batch: Any) -> None:
        if isinstance(batch, Mapping) and isinstance(indices := batch.get("episode_index"), Tensor):
            if indices.is_cpu:  # there is no wait to save, and tensors kept there fragment the heap
                self._seen.update((indices if indices.ndim == 1 else indices.flatten()).tolist())
                return
            self._held.append(indices.flatten())
            if len(self._held) == _BATCHES_HELD:
                self._settle()

    def among(self, episodes: Collection[Hashable]) -> set[Hashable]:
        self._settle()
        return self._seen.intersection(episodes)

    def _settle(self) -> None:
        if self._held:
            self._seen.update(torch.cat(self._held).tolist())
            self._held.clear()
