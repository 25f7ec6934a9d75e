"""Reads a ``torch.save`` file that ``weights_only`` refuses, with an inert placeholder for each object in it.

This module is passed to ``torch.load`` as its ``pickle_module``. Nothing that the file names is imported or called,
apart from the few functions that rebuild tensors.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class Placeholder(dict):
    """Stands for an object whose class was not loaded. As a dict, it holds the object's items and attributes."""

    def __new__(cls, *_: Any, **__: Any) -> "Placeholder":
        return super().__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __repr__(self) -> str:
        return "<object>"

    def __call__(self, *_: Any) -> "Placeholder":
        return self

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)
            vars(self).update({key: state[key] for key in ("_content", "_val") if key in state})  # OmegaConf's

    def append(self, item: Any) -> None:
        self[len(self)] = item


class Unpickler(pickle.Unpickler):
    """Gives tensors, paths and plain values as they are, and a :class:`Placeholder` for anything else."""

    def find_class(self, module: str, name: str) -> Any:
        # Functions are handed out in new wrappers, since a pickle can set attributes on what it is given.
        if module == "torch._utils" and name in _REBUILDERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.startswith("pathlib") and name.endswith("Path"):
            return lambda *parts: Path(*parts)
        known = {("collections", "OrderedDict"): OrderedDict, ("torch", "Size"): torch.Size}
        return known.get((module, name)) or type("Placeholder", (Placeholder,), {})


def load(file: Any, **options: Any) -> Any:
    """As ``pickle.load``."""
    return Unpickler(file, **options).load()


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """Everything in these nested containers, with its dotted path. Placeholders may refer to each other in circles."""
    waiting, seen = [("", value)], set()
    while waiting:
        path, each = waiting.pop()
        yield path, each
        if isinstance(each, dict | list | tuple | set) and id(each) not in seen:
            seen.add(id(each))
            waiting += [
                (f"{path}.{key}", part) for key, part in (each.items() if isinstance(each, dict) else enumerate(each))
            ]


def holds_placeholder(value: Any) -> bool:
    """Whether there is a placeholder, or a class of them, anywhere in these nested containers."""
    return any(issubclass(each if isinstance(each, type) else type(each), Placeholder) for _, each in members(value))
