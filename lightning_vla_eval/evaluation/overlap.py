"""Tells whether data is shared, by loading a little of it: between two loaders, or between a loader's batches."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_vla_eval.evaluation.isolation import seed_generators
from lightning_vla_eval.evaluation.loaders import base_dataset, known_indices
from lightning_vla_eval.policy.batches import leaves

_ITEMS_COMPARED = 5


def shares_examples(held_out: object, training: object) -> bool:
    """Whether two loaders plainly draw on the same examples. It seeds the global generators."""
    if held_out is training:
        return True
    if not isinstance(held_out, DataLoader) or not isinstance(training, DataLoader):
        return False
    if isinstance(held_out.dataset, IterableDataset) or isinstance(training.dataset, IterableDataset):
        return held_out.dataset is training.dataset
    ours, theirs = known_indices(held_out), known_indices(training)
    if ours is None or theirs is None:
        return False
    first, second = base_dataset(held_out), base_dataset(training)
    if first is not second and (len(first) != len(second) or signature(held_out) != signature(training)):
        return False
    members = theirs if isinstance(theirs, range) else set(theirs)
    return any(index in members for index in ours)


def signature(loader: DataLoader) -> tuple[int, str]:
    """The base data set's size, and a digest of a few items from across it. It seeds the global generators."""
    dataset, digest = base_dataset(loader), hashlib.blake2b()
    for index in range(0, len(dataset), len(dataset) // _ITEMS_COMPARED + 1):
        seed_generators(0, torch.device("cpu"))  # the same augmentation for both
        for leaf in _load(loader, [index]):
            if torch.is_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"):
                digest.update(torch.as_tensor(leaf).detach().to("cpu", torch.float64).numpy().tobytes())
    return len(dataset), digest.hexdigest()


def makes_new_tensors(loader: DataLoader, indices: Sequence[int]) -> bool:
    """Whether a batch is the caller's to change, and no view of the data set. It may draw from generators."""
    if loader.collate_fn is default_collate:
        return True
    if loader.num_workers:  # a data set that is meant for workers may not load here
        return False
    loads = _load(loader, indices), _load(loader, indices)
    first, second = ({leaf.untyped_storage().data_ptr() for leaf in each if torch.is_tensor(leaf)} for each in loads)
    return first.isdisjoint(second)


def _load(loader: DataLoader, indices: Sequence[int]) -> list[Any]:
    """The leaves of one batch."""
    dataset = base_dataset(loader)
    fetch: Any = getattr(dataset, "__getitems__", None) or (lambda indices: [dataset[index] for index in indices])
    return [leaf for _, leaf in leaves(loader.collate_fn(fetch(list(indices))))]
