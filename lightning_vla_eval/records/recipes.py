"""Recipes: a run's settings as flat JSON values, and the rule for when two of them are one model."""

import dataclasses
import enum
import math
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

MOST_SETTINGS, _DEEPEST, _LONGEST_LIST = 2000, 10, 32
#: The size of the training set. A split by episode changes it a little from seed to seed.
EXAMPLES = "data.examples"
_EXAMPLES_TOLERANCE = 0.1
#: Marks a recipe that was pieced together afterwards. What it lacks is unknown, and so is no difference.
PARTIAL = "is_partial"
#: What we derive is unknown where a recipe lacks it, as a lazy model's size is.
_DERIVED = re.compile(r"weights|trainer\..*")
_SECRET = re.compile(r"api_?key|secret|password|credential|(^|hf_?|hub_|auth_|access_|api_)token$", re.I)
#: A short text under such a name is a setting, as in ``image_key``, and a long one is a secret.
_MAYBE_SECRET, _SHORTEST_SECRET = re.compile(r"token$|key(_id)?$|auth", re.I), 16
_SEED = re.compile(r"(^|\.)((\w+_)?seed(_everything)?|random_state)$", re.I)
#: Settings that differ between the seeds of one model: where and how a job runs and logs, and its data's statistics.
_OF_ONE_RUN = re.compile(
    r"(^|\.)(wandb|hydra|loggers?|logging)[._]|(^|[._])(stats|statistics)(\.|$)"
    r"|(^|\.)((tb|tensorboard|model|video|eval)_)?"
    r"((out|output|logs?|save|results?)_?(dir|root|folder|path)|(ckpt|checkpoint|work|run|exp|cache|default_root)_?dir)$"
    r"|(^|\.)((run|exp|experiment|job)_?(name|id)|(num|n)_workers|pin_memory|persistent_workers|prefetch_factor"
    r"|resume(_from_checkpoint|_path)?|tags|notes|device|local_rank)$",
    re.I,
)
_SEED_IN_NAME = re.compile(r"(seed[=_-]?)\d+", re.I)
_STATISTIC = re.compile(r"(^|[._])(mean|std|min|max|q01|q99)s?$", re.I)


def as_recipe(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings as JSON values by dotted name. An object that holds no settings stands as its class's name.

    Secrets are left out, as reports are shared.

    Example:
        >>> as_recipe({"lr": 0.1, "net": {"sizes": (8, 4)}, "api_key": "abc"}, "model")
        {'model.lr': 0.1, 'model.net.sizes': [8, 4]}
    """
    return dict(islice(_flattened(settings, prefix, ()), MOST_SETTINGS))


def _flattened(value: Any, name: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    value = _unwrapped(value)
    if hasattr(value, "tolist") and hasattr(value, "shape"):  # an array, a tensor or one of NumPy's numbers
        is_small = type(value).__name__ in ("Tensor", "ndarray") and math.prod(value.shape) <= MOST_SETTINGS
        value = value.tolist() if is_small or isinstance(value, np.generic) else type(value)
    members = None if len(above) == _DEEPEST or id(value) in above else _members(value)
    if members is None:
        plain = _plain(value)
        if not (isinstance(plain, str) and len(plain) >= _SHORTEST_SECRET and _MAYBE_SECRET.search(name)):
            yield name, plain
        return
    found = (
        pair
        for key, member in islice(members.items(), MOST_SETTINGS)
        if (key == "_target_" or not str(key).startswith("_")) and not _SECRET.search(str(key))
        for pair in _flattened(member, f"{name}.{key}" if name else str(key), (*above, id(value)))
    )
    if not isinstance(value, list | tuple):
        yield from found
    elif not _STATISTIC.search(name):  # a normaliser's numbers follow from the seed's split
        items = list(islice(found, MOST_SETTINGS))
        if len(value) > _LONGEST_LIST:
            yield name, f"{len(value)} items, {zlib.crc32(repr(items).encode()):08x}"
        elif [key for key, _ in items] == [f"{name}.{index}" for index in range(len(value))]:
            yield name, [item for _, item in items]
        else:
            yield from items


def _unwrapped(value: Any) -> Any:
    """What one of OmegaConf's nodes holds. References to other settings are resolved, but no resolver is run."""
    attributes = getattr(value, "__dict__", {})
    content = attributes.get("_content", attributes.get("_val", value))
    if content is value or not isinstance(content, dict) or isinstance(value, dict):
        return content
    resolved = dict(content)
    for key, node in content.items():
        if isinstance(text := _unwrapped(node), str) and "${" in text and ":" not in text:
            with suppress(Exception):
                resolved[key] = value[key]
    return resolved


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:MOST_SETTINGS]))
    if isinstance(value, partial):
        return {"function": value.func, **dict(enumerate(value.args)), **value.keywords}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    is_config = re.search("Namespace|Config|Settings|Args|Options", type(value).__name__)
    return getattr(value, "__dict__", None) if is_config else None


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    for kind in (int, float, str):
        if isinstance(value, kind):
            return str(value) if isinstance(value, float) and not math.isfinite(value) else kind(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "__name__", type(value).__name__)


def differing_settings(recipes: Sequence[Mapping[str, Any]], ignored: Collection[str] = ()) -> list[str]:
    """The settings in which these recipes are different models. ``ignored`` names further ones that do not count."""

    def differs(key: str) -> bool:
        known = [recipe for recipe in recipes if key in recipe or not (PARTIAL in recipe or _DERIVED.fullmatch(key))]
        first, *others = values = [recipe.get(key) for recipe in known]
        if all(other == first for other in others):
            return False
        if key == EXAMPLES and all(isinstance(value, int) for value in values):
            return not all(math.isclose(first, other, rel_tol=_EXAMPLES_TOLERANCE) for other in others)  # type: ignore[arg-type]
        masked = [_SEED_IN_NAME.sub(r"\1", value) if isinstance(value, str) else value for value in values]
        return any(other != masked[0] for other in masked)

    def is_ignored(key: str) -> bool:
        return any(fnmatchcase(f".{key}.", f"*.{pattern}.*") for pattern in ignored) or bool(
            _OF_ONE_RUN.search(key) or _SEED.search(key)
        )

    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != PARTIAL)
    return [key for key in keys if differs(key) and not is_ignored(key)]
