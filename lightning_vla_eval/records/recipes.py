"""Recipes: a run's settings as flat JSON values, and the rule for when two of them are one model."""

import dataclasses
import enum
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any

MOST_SETTINGS, _DEEPEST, _LONGEST_LIST = 2000, 10, 32
#: The size of the training set. A split by episode changes it a little from seed to seed.
EXAMPLES = "data.examples"
_EXAMPLES_TOLERANCE = 0.1
#: Marks a recipe that was pieced together afterwards. What it lacks is unknown, and so is no difference.
PARTIAL = "is_partial"
_SECRET = re.compile(r"(^|_)(api_?key|secret|password|credentials?)($|_)|(^|(hf|hub|auth|access|api)_)token$", re.I)
#: Settings that differ between the seeds of one model: the seed, and where and how a job runs and logs.
_OF_ONE_RUN = re.compile(
    r"(^|\.)(\w+_)?seed(_everything)?$|(^|\.)(wandb|hydra|loggers?|logging)[._]"
    r"|(^|\.)(\w+_)?(out|output|logs?|save|ckpt|checkpoint|work|run|exp|cache|default_root)_?(dir|root|folder)$"
    r"|(^|\.)((run|exp|experiment|job)_?(name|id)|(num|n)_workers|pin_memory|persistent_workers|prefetch_factor"
    r"|resume\w*|tags|notes|device|local_rank)$",
    re.I,
)


def as_recipe(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings as JSON values by dotted name. An object that holds no settings stands as its class's name.

    Secrets are left out, as reports are shared.

    Example:
        >>> as_recipe({"lr": 0.1, "net": {"sizes": (8, 4)}, "api_key": "abc"}, "model")
        {'model.lr': 0.1, 'model.net.sizes': [8, 4]}
    """
    return dict(islice(_flattened(settings, prefix, ()), MOST_SETTINGS))


def _flattened(value: Any, name: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    attributes = getattr(value, "__dict__", {})
    # OmegaConf's nodes, read without resolving their references.
    value = attributes.get("_content", attributes.get("_val", value))
    members = None if len(above) == _DEEPEST or id(value) in above else _members(value)
    if members is None:
        yield name, _plain(value)
        return
    found = (
        pair
        for key, member in islice(members.items(), MOST_SETTINGS)
        if (key == "_target_" or not str(key).startswith("_")) and not _SECRET.search(str(key))
        for pair in _flattened(member, f"{name}.{key}" if name else str(key), (*above, id(value)))
    )
    if isinstance(value, list | tuple):
        items = list(islice(found, MOST_SETTINGS))
        is_flat = [key for key, _ in items] == [f"{name}.{index}" for index in range(len(value))]
        yield from [(name, [item for _, item in items])] if is_flat and len(items) <= _LONGEST_LIST else items
    else:
        yield from found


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
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    for kind in (int, float, str):
        if isinstance(value, kind):
            return str(value) if isinstance(value, float) and not math.isfinite(value) else kind(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "__name__", type(value).__name__)


def differing_settings(recipes: Sequence[Mapping[str, Any]], ignored: Collection[str] = ()) -> list[str]:
    """The settings in which these recipes are different models. ``ignored`` names further ones that do not count."""

    def differs(key: str) -> bool:
        first, *others = values = [recipe.get(key) for recipe in recipes if key in recipe or PARTIAL not in recipe]
        if key == EXAMPLES and all(isinstance(value, int) for value in values):
            return not all(math.isclose(first, other, rel_tol=_EXAMPLES_TOLERANCE) for other in others)  # type: ignore[arg-type]
        return any(other != first for other in others)

    def is_ignored(key: str) -> bool:
        return any(fnmatchcase(f".{key}.", f"*.{pattern}.*") for pattern in ignored) or bool(_OF_ONE_RUN.search(key))

    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != PARTIAL)
    return [key for key in keys if differs(key) and not is_ignored(key)]
