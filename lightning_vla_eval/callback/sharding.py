"""Lets a policy call a model under FSDP. A unit gathers its weights in ``forward``, which a policy may bypass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from lightning_vla_eval.callback.patches import Patches, is_a
from lightning_vla_eval.evaluation.placement import Placement

_FSDP1, _FSDP2 = "FullyShardedDataParallel", "FSDPModule"
_STAND_IN = "_evaluation_pass"


def is_sharded(model: nn.Module) -> bool:
    return any(is_a(part, _FSDP1, _FSDP2) for part in model.modules())


@contextmanager
def fitted_to_shards(placement: Placement, model: nn.Module) -> Iterator[Placement]:
    """The placement for ``model``, which is the strategy's: the module with any wrapper around it."""
    if not is_sharded(model):
        yield placement
        return
    units = list(_units(model))
    dtype = next(filter(None, map(_compute_dtype, units)), None)

    def with_weights(model_calls: Callable[[], Any]) -> Any:
        for unit in reversed(units):
            model_calls = partial(_gathered, unit, model_calls)
        with _default_dtype(dtype):
            return model_calls()

    yield replace(placement, dtype=dtype or placement.dtype, with_weights=with_weights)
    for part in model.modules():
        if is_a(part, _FSDP2):
            part.reshard()  # type: ignore[operator]  # a root keeps its weights for a backward pass


def _units(module: nn.Module, is_outermost: bool = True) -> Iterator[nn.Module]:
    """The sharded modules whose other methods a policy may call, outermost first.

    The blocks in a list and torch's own layers are called, and gather for themselves.
    """
    if is_a(module, _FSDP1, _FSDP2):
        inner = module.module if is_a(module, _FSDP1) else module
        kind = next(parent for parent in type(inner).__mro__ if "fsdp" not in parent.__module__.split("."))
        if is_outermost or not kind.__module__.startswith("torch.nn."):
            yield module
        is_outermost = False
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        for child in module.children():
            yield from _units(child, is_outermost)


def _gathered(unit: Any, model_calls: Callable[[], Any]) -> Any:
    """Have FSDP take ``model_calls`` for the unit's forward pass. Its real one may be called inside."""
    patches, results = Patches(), []

    def stand_in(*_: Any) -> None:
        patches.undo()
        with ExitStack() as stack:
            # Or the real pass would free the weights as it ends.
            if is_a(unit, _FSDP1):
                patches.set(unit, "forward", unit.module)
            else:
                stack.enter_context(unit.register_forward_hook(lambda *_: unit.unshard()))
            results.append(model_calls())  # not returned, as FSDP would cast it

    try:
        if is_a(unit, _FSDP1):
            patches.set(unit.module, "_call_impl", stand_in)  # below the user's hooks, which expect an output
            unit.forward(torch.empty(0))
        else:
            patches.set(unit, _STAND_IN, stand_in)
            # From where this torch keeps FSDPModule: it has moved between versions.
            home = next(parent.__module__ for parent in type(unit).__mro__ if parent.__name__ == _FSDP2)
            import_module(home).register_fsdp_forward_method(unit, _STAND_IN)
            getattr(unit, _STAND_IN)(torch.empty(0))
    finally:
        patches.undo()
    return results[0]


def _compute_dtype(unit: Any) -> torch.dtype | None:
    """What FSDP's own mixed precision casts the gathered weights to."""
    return (unit.mixed_precision if is_a(unit, _FSDP1) else unit._get_fsdp_state()._mp_policy).param_dtype


@contextmanager
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    """As Lightning's "-true" precisions do. An adapter casts to it where weights have several types."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
