"""Lets a policy call a model under FSDP. A root gathers its weights in ``forward``, which a policy may bypass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_vla_eval.callback.patches import Patches, is_a
from lightning_vla_eval.evaluation.placement import Placement

_FSDP1, _FSDP2 = "FullyShardedDataParallel", "FSDPModule"


def is_sharded(model: nn.Module) -> bool:
    return any(is_a(part, _FSDP1, _FSDP2) for part in model.modules())


@contextmanager
def fitted_to_shards(placement: Placement, model: nn.Module) -> Iterator[Placement]:
    """The placement for ``model``, which is the strategy's: the module with any wrapper around it."""
    if not is_sharded(model):
        yield placement
        return
    roots = list(_roots(model))
    dtype = next(filter(None, map(_compute_dtype, roots)), None)

    def with_weights(model_calls: Callable[[], Any]) -> Any:
        for root in roots:
            model_calls = partial(_inside_forward, root, model_calls)
        with _default_dtype(dtype):
            return model_calls()

    yield replace(placement, dtype=dtype or placement.dtype, with_weights=with_weights)
    for part in model.modules():
        if is_a(part, _FSDP2):
            part.reshard()  # type: ignore[operator]  # a root keeps its weights for a backward pass


def _roots(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost sharded modules, but for the blocks in a list: those are called, and gather for themselves."""
    if is_a(module, _FSDP1, _FSDP2):
        yield module
    elif not isinstance(module, nn.ModuleList | nn.Sequential):
        for child in module.children():
            yield from _roots(child)


def _inside_forward(root: Any, model_calls: Callable[[], Any]) -> Any:
    """Call the root, and have that run ``model_calls`` in place of its ``forward``."""
    patches, results = Patches(), []

    def forward(*_: Any) -> None:
        patches.undo()
        results.append(model_calls())  # not returned, as FSDP would cast it

    patches.set(root.module if is_a(root, _FSDP1) else root, "forward", forward)
    try:
        root(torch.empty(0))
    finally:
        patches.undo()
    return results[0]


def _compute_dtype(root: Any) -> torch.dtype | None:
    """What FSDP's own mixed precision casts the gathered weights to."""
    return (root.mixed_precision if is_a(root, _FSDP1) else root._get_fsdp_state()._mp_policy).param_dtype


@contextmanager
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    """As Lightning's "-true" precisions do. An adapter casts to it where weights have several types."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype or before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
