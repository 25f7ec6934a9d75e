"""A Gymnasium observation in LeRobot's keys."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim.suite import IMAGE_PREFIX, Observation

_STATE_NAMES = ("", "state", "agent_pos", "observation")
_IMAGE_GROUPS = ("pixels", "images")
_CHANNELS = (1, 3, 4)


def convert(observation: Any) -> Observation:
    """An observation in LeRobot's keys.

    Images become ``observation.images.<name>``, the main vector ``observation.state``, and text is left out.

    Example:
        >>> image, vector = np.zeros((8, 8, 3), np.uint8), np.zeros(2)
        >>> list(convert({"pixels": {"top": image}, "agent_pos": vector, "goal": vector}))
        ['observation.images.top', 'observation.state', 'observation.goal']
    """
    converted: Observation = {}
    for path, leaf in _leaves(observation):
        if isinstance(leaf, str):
            continue
        name, value = ".".join(path), np.atleast_1d(leaf)
        if value.dtype.kind not in "biuf":
            raise TypeError(f"Expected numbers or text in the observation's {name or 'value'}, got {leaf!r}.")
        if is_image := value.dtype == np.uint8 and value.ndim == 3:
            value = value if value.shape[-1] in _CHANNELS else np.moveaxis(value, 0, -1)
        if name.startswith("observation.") and len(path) == 1:
            key = name
        elif is_image:
            key = IMAGE_PREFIX + (".".join(part for part in path if part not in _IMAGE_GROUPS) or "image")
        else:
            key = "observation.state" if name in _STATE_NAMES else f"observation.{name}"
        if key in converted:
            raise InputError(f"Two parts of the observation would both be {key}. Rename {name!r} with a wrapper.")
        converted[key] = value
    return converted


def text_in(observation: Any) -> str | None:
    """The first text in an observation: its instruction."""
    return next((leaf for _, leaf in _leaves(observation) if isinstance(leaf, str)), None)


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, (*path, str(key)))
    else:
        yield path, value
