"""Changes to a Trainer's objects that last for one run."""

from collections.abc import Callable, Iterable
from typing import Any

_ABSENT = object()


def is_a(instance: object, *class_names: str) -> bool:
    """``isinstance`` by name, which holds in both of Lightning's namespaces and for classes that a version lacks."""
    return any(parent.__name__ in class_names for parent in type(instance).__mro__)


def has_stock_hooks(owner: object, hooks: Iterable[str]) -> bool:
    """Whether these are all still Lightning's own: overridden neither by a subclass nor on the instance."""
    names = (getattr(getattr(owner, hook), "__qualname__", "") for hook in hooks)
    return all(name.startswith(("ModelHooks.", "DataHooks.")) for name in names)


class Patches:
    """Sets attributes on instances, and takes them all back."""

    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[object, object]] = {}

    def set(self, owner: object, name: str, value: object) -> None:
        self._originals.setdefault((id(owner), name), (owner, vars(owner).get(name, _ABSENT)))
        vars(owner)[name] = value

    def after_next(self, module: object, hook: str, action: Callable[..., None]) -> None:
        """Run ``action`` once, right after the module's own hook, which Lightning calls after every callback's."""

        def then_act(call: Callable[..., Any], *arguments: Any) -> Any:
            result = call(*arguments)
            action(*arguments)
            return result

        self.around_next(module, hook, then_act)

    def around_next(self, owner: object, method: str, wrapper: Callable[..., Any]) -> None:
        """Have the method's next call run ``wrapper(method, *arguments)`` in its place."""
        before, call = vars(owner).get(method, _ABSENT), getattr(owner, method)

        def once(*arguments: Any) -> Any:
            _put_back(owner, method, before)
            return wrapper(call, *arguments)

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
