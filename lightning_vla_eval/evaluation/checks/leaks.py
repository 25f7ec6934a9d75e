"""Finds held-out examples and episodes that training uses too."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_vla_eval.evaluation.held_out.loaders import base_dataset, known_indices, signature

_BATCHES_HELD = 256


def shares_examples(held_out: object, training: object) -> bool:
    """Whether two loaders plainly draw on the same examples."""
    if held_out is training:
        return True
    if not isinstance(held_out, DataLoader) or not isinstance(training, DataLoader):
        return False
    if isinstance(held_out.dataset, IterableDataset) or isinstance(training.dataset, IterableDataset):
        return held_out.dataset is training.dataset
    ours, theirs = known_indices(held_out), known_indices(training)
    first, second = base_dataset(held_out), base_dataset(training)
    if ours is None or theirs is None or len(first) != len(second):
        return False
    members = theirs if isinstance(theirs, range) else set(theirs)
    in_worker = bool(held_out.num_workers or training.num_workers)
    return any(index in members for index in ours) and (
        first is second or signature(held_out, in_worker) == signature(training, in_worker)
    )


class TrainingEpisodes:
    """Collects the ``episode_index`` values of training batches, without making the host wait for each."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._held: list[Tensor] = []

    def add(self, batch: Any) -> None:
        """Note a training batch's episodes, if it names them."""
        if isinstance(batch, Mapping) and isinstance(indices := batch.get("episode_index"), Tensor):
            if indices.is_cpu:  # there is no wait to save, and tensors kept there fragment the heap
                self._seen.update((indices if indices.ndim == 1 else indices.flatten()).tolist())
                return
            self._held.append(indices.flatten())
            if len(self._held) == _BATCHES_HELD:
                self.among(())

    def among(self, episodes: Collection[Hashable]) -> set[Hashable]:
        """Those of ``episodes`` that training has used."""
        if self._held:
            self._seen.update(torch.cat(self._held).tolist())
            self._held.clear()
        return self._seen.intersection(episodes)
