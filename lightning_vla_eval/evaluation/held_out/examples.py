"""Held-out examples: how a batch is read, and how whole episodes are held out of a dataset."""

import dataclasses
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.batches import is_text_column, leaves

_TARGET_KEYS = ("action", "action_is_pad")


@dataclass(frozen=True)
class Example:
    """A held-out batch, split into what the policy sees and what it is scored against. ``unpack`` returns one.

    Args:
        observation: the argument of the policy's ``encode``.
        actions: the demonstrated chunks, ``(B, H, A)``.
        mask: boolean, True where an action counts; ``(B, H, A)``, ``(B, H)`` or ``(B,)``.
        episode: each row's episode, by which standard errors are clustered.
        task: each row's task, for scores by task.
        frame: each row's control step within its episode, from 0, for the error along whole episodes.

    Example:
        >>> batch = {"state": torch.zeros(5, 3), "chunk": torch.zeros(5, 8, 2), "padding": torch.zeros(5, 8).bool()}
        >>> Example(batch["state"], batch["chunk"], mask=~batch["padding"]).actions.shape
        torch.Size([5, 8, 2])
    """

    observation: Any
    actions: Tensor
    mask: Tensor | None = None
    episode: Tensor | Sequence[Hashable] | None = None
    task: Tensor | Sequence[Hashable] | None = None
    frame: Tensor | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.actions, Tensor) or self.actions.ndim < 2:
            got = tuple(self.actions.shape) if isinstance(self.actions, Tensor) else type(self.actions).__name__
            raise InputError(f"Expected the demonstrated actions as a tensor of shape (B, H, A), got {got}.")
        for name, labels in (("episode", self.episode), ("task", self.task), ("frame", self.frame)):
            if labels is not None and (isinstance(labels, str) or len(labels) != len(self.actions)):
                raise InputError(f"Expected one {name} for each of the {len(self.actions)} rows, got {labels!r}.")


def read_example(
    transfer: Callable[[Any], Any], unpack: Callable[[Any], Example] | None, dtype: torch.dtype | None, batch: Any
) -> Example:
    """Bring a loaded batch to the device, where floats become ``dtype``, and unpack it. The target is not rounded."""
    if isinstance(batch, Example) and unpack is None:
        batch = dict(vars(batch))  # Lightning moves no frozen dataclass
    uncast = [leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor)] if dtype and dtype.itemsize < 4 else []
    example = (unpack or default_unpack)(transfer(batch))
    if not isinstance(example, Example):
        raise TypeError(f"unpack must return an Example(observation, actions), got {type(example).__name__}.")
    # bf16-true rounds the whole batch, and 2048 +/- 3 would become 2048.
    target = actions = example.actions
    for original in reversed(uncast) if actions.element_size() < 4 else ():
        if original.shape == actions.shape and original.is_floating_point() and original.element_size() > 2:
            wide = original.to(actions.device, torch.float32, non_blocking=actions.is_cuda)
            # Chosen on the device, so that the host need not wait for it.
            target = wide.where(wide.to(actions.dtype).isclose(actions, 0, 0, equal_nan=True).all(), target)
    return example if target is actions else dataclasses.replace(example, actions=target)


def default_unpack(batch: Any) -> Example:
    """Read an ``(observation, actions)`` pair or a LeRobot dict, and keep the target out of the observation.

    A dataclass or named tuple is read by its field names, which may be LeRobot's or :class:`Example`'s.
    """
    if isinstance(batch, Example):
        return batch
    fields = _fields(batch)
    if "action" in fields:
        padding = fields.get("action_is_pad")
        mask = None if padding is None else padding == 0
        task = fields.get("task")
        # Some datasets keep tokens or goal images under this key.
        task = task if is_text_column(task) else None
        episode, frame = fields.get("episode_index"), fields.get("frame_index")
        frame = frame if isinstance(frame, Tensor) and frame.shape[:1] == np.shape(fields["action"])[:1] else None
        return Example(_without_target(fields), fields["action"], mask, episode, task, frame)
    if "observation" in fields and "actions" in fields:
        return Example(**{field.name: fields.get(field.name) for field in dataclasses.fields(Example)})  # type: ignore[arg-type]
    if isinstance(batch, list | tuple) and len(batch) == 2:
        observation, actions = batch
        has_target = isinstance(observation, Mapping) and "action" in observation
        return Example(_without_target(observation) if has_target else observation, actions)
    size = f" of length {len(batch)}" if isinstance(batch, list | tuple) else ""
    raise InputError(
        "Expected a held-out batch to be an (observation, actions) pair or to have the key 'action', got a "
        f"{type(batch).__name__}{f' with the keys {list(fields)}' if fields else size}. "
        "Pass unpack=lambda batch: Example(observation=..., actions=...)."
    )


def _fields(batch: Any) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        return batch
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return batch._asdict() if hasattr(batch, "_asdict") else {}


def _without_target(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _TARGET_KEYS}


def as_list(labels: Any) -> list[Hashable]:
    """One label for each row, from a list, an array or a tensor. With a history, a row's last label counts."""
    if isinstance(labels, Tensor | np.ndarray):
        return labels.reshape(len(labels), -1)[:, -1].tolist()
    return list(labels)


class Labels(NamedTuple):
    """Of a batch's rows: their keys, and their episodes, tasks and frames, each of which may be None."""

    keys: Sequence[int]
    episodes: Any
    tasks: Any
    frames: Any

    def are_placed(self) -> bool:
        """Of joined labels: whether each row is known as one frame of one episode, and no two as the same."""
        places = {*zip(self.episodes, self.frames, strict=True)}
        return len(places) == len(self.keys) and all(e is not None and isinstance(f, Real) for e, f in places)


def joined_labels(batches: Sequence[Labels]) -> Labels:
    """These batches' labels as lists, with None for each row that has none."""

    def join(column: Sequence[Any]) -> list[Any]:
        if all(isinstance(each, Tensor) and each.shape[1:] == column[0].shape[1:] for each in column):
            return as_list(torch.cat([*column]))  # one wait for the device
        parts = zip(batches, column, strict=True)
        return [
            label for batch, each in parts for label in ([None] * len(batch.keys) if each is None else as_list(each))
        ]

    return Labels(*map(join, zip(*batches, strict=True)))


def split_by_episode(
    dataset: Any, episodes: Sequence[Hashable] | Tensor | np.ndarray | None = None, held_out: float = 0.1, seed: int = 0
) -> tuple[Subset, Subset]:
    """Split a dataset into a training part and a held-out part that share no episode.

    A frame's neighbours in training would flatter every held-out score.

    Args:
        dataset: any indexed dataset.
        episodes: each item's episode. By default its ``episode_index``, which a ``LeRobotDataset`` gives without
            decoding a frame.
        held_out: the share of the episodes to hold out. Each part gets at least one.
        seed: picks them.

    Returns:
        The training part and the held-out part.

    Example:
        >>> training, held_out = split_by_episode("aabbbcc", episodes=[0, 0, 1, 1, 1, 2, 2], held_out=0.3)
        >>> "".join(training), "".join(held_out)
        ('aacc', 'bbb')
    """
    if not 0 < held_out < 1:
        raise InputError(f"held_out must be a share between 0 and 1, got {held_out!r}.")
    labels = as_list(_episode_column(dataset) if episodes is None else episodes)
    if len(labels) != len(dataset):
        raise InputError(f"Expected an episode for each of the {len(dataset)} items, got {len(labels)}.")
    distinct = sorted(set(labels), key=str)
    if len(distinct) < 2:
        raise InputError(f"A split needs at least 2 episodes, got {len(distinct)}.")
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
        raise InputError("The dataset's items have no 'episode_index'. Pass episodes=, with one for each item.")
    return [int(dataset[index]["episode_index"]) for index in range(len(dataset))]
