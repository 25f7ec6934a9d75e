"""Finds held-out examples and episodes that training uses too."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_vla_eval.evaluation.held_out.examples import Example, as_list
from lightning_vla_eval.evaluation.held_out.loaders import base_dataset, known_indices, signature

_BATCHES_HELD, _ACTION_VALUES_HELD = 256, 2**20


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


def shares_numbering(held_out: object, training: Sequence[object]) -> bool:
    """Whether an ``episode_index`` plainly means the same episode in a held-out loader and in all of training's.

    Each dataset may number its episodes from 0, so they must draw on one dataset, or on objects over the same files.
    """
    in_worker = any(getattr(loader, "num_workers", 0) for loader in (held_out, *training))
    return bool(training) and all(_same_source(held_out, loader, in_worker) for loader in training)


def _same_source(first: Any, second: Any, in_worker: bool) -> bool:
    ours, theirs = _innermost(first), _innermost(second)
    # LeRobot's datasets keep their episodes' numbers, whichever of them they load.
    files = [(getattr(each, "repo_id", None), getattr(each, "root", None)) for each in (ours, theirs)]
    if ours is theirs or (all(files[0]) and files[0] == files[1]):
        return True
    if not all(isinstance(each, DataLoader) and known_indices(each) is not None for each in (first, second)):
        return False
    # By the actions alone, since training often has an object of its own in order to augment the images.
    return len(base_dataset(first)) == len(base_dataset(second)) and (
        signature(first, in_worker, "action") == signature(second, in_worker, "action")
    )


def _innermost(holder: Any) -> Any:
    """The dataset under a loader and under any wrappers of one dataset, such as ``Subset``."""
    seen = set()
    while id(holder) not in seen:
        seen.add(id(holder))
        held: list[Any] = [each for each in getattr(holder, "__dict__", {}).values() if isinstance(each, Dataset)]
        held = held or [getattr(holder, "dataset", None)]  # a list or a range is a dataset too
        if len(held) == 1 and hasattr(held[0], "__getitem__") and not isinstance(held[0], str):
            holder = held[0]
    return holder


class TrainingEpisodes:
    """Collects the ``episode_index`` values of training batches, and the first ones' actions. The host never waits."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._held: list[Tensor] = []
        self._chunks: list[tuple[Tensor, Tensor]] = []
        self._room = _ACTION_VALUES_HELD

    def add(self, batch: Any) -> None:
        """Note a training batch's episodes, if it names them."""
        if isinstance(batch, Mapping) and isinstance(indices := batch.get("episode_index"), Tensor):
            actions = batch.get("action") if self._room > 0 else None
            if isinstance(actions, Tensor) and actions.shape[:1] == indices.shape[:1]:
                self._chunks.append((indices.clone(), actions.detach().clone()))
                self._room -= max(actions.numel(), 1024)  # a small tensor takes more memory than its values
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

    def have_steps_of(self, example: Example) -> bool:
        """Whether training's chunks overlap a held-out batch's, as those of neighbouring frames of one episode do."""
        episodes: dict[bytes, set[Hashable]] = defaultdict(set)
        for chunks in self._chunks:
            for episode, move in _moves(*chunks):
                episodes[move].add(episode)
        # A move that several episodes make, as from a home pose or with a keyboard, tells nothing.
        can_tell = len(set().union(*episodes.values())) > 1
        return can_tell and any(episodes[move] == {each} for each, move in _moves(example.episode, example.actions))


def _moves(episodes: Any, actions: Tensor) -> Iterator[tuple[Hashable, bytes]]:
    """Each pair of different actions that follow each other in a chunk, with its episode."""
    if episodes is not None and actions.ndim > 2 and len(actions):
        for episode, chunk in zip(as_list(episodes), actions.to("cpu", torch.float32).numpy(), strict=True):
            steps = [step.tobytes() for step in chunk]
            yield from ((episode, first + second) for first, second in pairwise(steps) if first != second)
