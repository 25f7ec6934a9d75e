"""Operations on batches of any nesting: mappings, sequences and dataclasses of tensors."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import repeat
from typing import Any

from torch import Tensor

_CONSTANTS = (str, bool, int, float, type(None))


def _children(node: Any) -> dict[Any, Any] | None:
    """A container's members by key, or None for a leaf. A list of strings, one for each row, is a leaf."""
    if isinstance(node, Tensor):  # most are, and the other checks are slow
        return None
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple) and not is_text_column(node):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def is_text_column(node: Any) -> bool:
    """Whether this is a list of strings, as a batch holds its instructions."""
    return isinstance(node, list | tuple) and len(node) > 0 and all(map(isinstance, node, repeat(str)))


def leaves(batch: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, with its dotted path."""
    children = _children(batch)
    if children is None:
        yield path, batch
    else:
        for key, child in children.items():
            yield from leaves(child, f"{path}.{key}" if path else str(key))


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A batch of the same types with ``function`` applied to each leaf. The given containers are not changed."""
    children = _children(batch)
    if children is None:
        return function(batch)
    mapped = {key: map_leaves(function, child) for key, child in children.items()}
    if isinstance(batch, list | tuple):
        return batch._make(mapped.values()) if hasattr(batch, "_make") else type(batch)(mapped.values())
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        return mapped
    rebuilt = copy.copy(batch)
    for key, value in mapped.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # frozen dataclasses too
    return rebuilt


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A batch of the same types with ``function`` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def _is_column(leaf: Any) -> bool:
    """Whether a leaf has an entry for each row: a tensor with a first dimension, or a list of strings."""
    return leaf.ndim > 0 if isinstance(leaf, Tensor) else is_text_column(leaf)


def row_count(batch: Any) -> int | None:
    """The batch size, or None where it is unclear: the leaves disagree, or one is opaque, such as a cache."""
    sizes = set()
    for path, leaf in leaves(batch):
        if _is_column(leaf):
            sizes.add(len(leaf))
        elif not isinstance(leaf, (Tensor, *_CONSTANTS)):
            return None
        elif isinstance(leaf, int | float) and path.rpartition(".")[2].isdigit():
            return None  # a list of numbers may or may not have one for each row
    return sizes.pop() if len(sizes) == 1 else None


def take_rows(batch: Any, rows: list[int]) -> Any:
    """The given rows of a batch that has a ``row_count``."""

    def take(leaf: Any) -> Any:
        if not _is_column(leaf):
            return leaf
        return leaf[rows] if isinstance(leaf, Tensor) else [leaf[row] for row in rows]

    return map_leaves(take, batch)


def repeat_rows(batch: Any, times: int) -> Any:
    """``repeat_interleave`` along the rows of a batch that has a ``row_count``."""

    def repeat_leaf(leaf: Any) -> Any:
        if not _is_column(leaf):
            return leaf
        if isinstance(leaf, Tensor):
            return leaf.repeat_interleave(times, dim=0)
        return [item for item in leaf for _ in range(times)]

    return map_leaves(repeat_leaf, batch)
