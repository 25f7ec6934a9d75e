"""Changes to a Trainer's objects that last for one run."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


def is_a(instance: object, *class_names: str) -> bool:
    """``isinstance`` by name, which holds in both of Lightning's namespaces and for classes that a version lacks."""
    return any(parent.__name__ in class_names for parent in type(instance).__mro__)


class Patches:
    """Sets attributes on instances, and takes them all back."""

    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[object, object]] = {}

    def set(self, owner: object, name: str, value: object) -> None:
        self._originals.setdefault((id(owner), name), (owner, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def after_next(self, module: object, hook: str, action: Callable[..., None]) -> None:
        """Run ``action`` once, right after the module's own hook, which Lightning calls after every callback's."""
        before, call = vars(module).get(hook, _ABSENT), getattr(module, hook)

        def once(*arguments: Any) -> Any:
            _put_back(module, hook, before)
            result = call(*arguments)
            action(*arguments)
            return result

        self.set(module, hook, once)

    def before_next(self, owner: object, method: str, change: Callable[[Any], Any]) -> None:
        """Pass the one argument of the method's next call through ``change``."""
        before, call = vars(owner).get(method, _ABSENT), getattr(owner, method)

        def once(argument: Any) -> Any:
            _put_back(owner, method, before)
            return call(change(argument))

        self.set(owner, method, once)

    def undo(self) -> None:
        while self._originals:
            (_, name), (owner, original) = self._originals.popitem()
            _put_back(owner, name, original)


def _put_back(owner: object, name: str, original: object) -> None:
    if original is _ABSENT:
        vars(owner).pop(name, None)
    else:
        vars(owner)[name] = original
