"""Checks and parsing of the arguments that users give, for every layer."""

import re
from collections.abc import Collection
from numbers import Integral
from typing import Any


class InputError(ValueError):
    """Input that cannot be used. The message names the cause, so a command prints it without a traceback."""


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def check_name(name: str, value: object) -> None:
    """Refuse text that cannot be part of a logged key: loggers differ in what else they accept."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w.\- ]+", value):
        raise InputError(f"{name} may hold letters, digits, spaces and . _ - only, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of ``choices``, and list them."""
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Expected one of: {', '.join(choices)}.")


def is_a(instance: object, *class_names: str) -> bool:
    """``isinstance`` by name, which holds in both of Lightning's namespaces and for classes that a version lacks."""
    return any(parent.__name__ in class_names for parent in type(instance).__mro__)


def lightning_namespace(kind: type) -> str:
    """The namespace of Lightning that a class is written in. A Trainer takes only the modules of its own."""
    is_standalone = any(parent.__module__.startswith("pytorch_lightning.") for parent in kind.__mro__)
    return "pytorch_lightning" if is_standalone else "lightning.pytorch"


def instantiate(parser: Any, parsed: Any) -> Any:
    """Build the classes that a parsed config names. The method was renamed in 4.49."""
    return (parser.instantiate if hasattr(parser, "instantiate") else parser.instantiate_classes)(parsed)
