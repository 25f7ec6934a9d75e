"""Runs a policy on a model that FSDP has sharded.

A sharded unit gathers its weights in ``forward``, which a policy may bypass, and it gathers them from every rank, so
all ranks must call the model equally often, and pass through the same units in each call.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Generic, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from lightning_vla_eval._arguments import InputError, is_a
from lightning_vla_eval.evaluation.distributed import DistributedContext, OutOfStep, StoppedByPeer
from lightning_vla_eval.policy.batches import map_tensors

T = TypeVar("T")
FSDP1, FSDP2 = "FullyShardedDataParallel", "FSDPModule"
_METHOD = "_evaluation_pass"
#: Stands for a unit's number where a call has ended.
_END = -1


class ShardedModel:
    """Gathers the weights of ``model``'s outer units around a policy's calls.

    Attributes:
        dtype: what FSDP's own mixed precision casts the gathered weights to, if anything.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._units = model, list(_outer_units(model))
        self._all_units: list[Any] = [part for part in model.modules() if is_a(part, FSDP1, FSDP2)]
        self._announce: Callable[[int], None] = lambda _: None
        policies = (
            unit.mixed_precision if is_a(unit, FSDP1) else unit._get_fsdp_state()._mp_policy for unit in self._units
        )
        self.dtype: torch.dtype | None = next((each.param_dtype for each in policies if each.param_dtype), None)

    def call(self, model_calls: Callable[[], T]) -> T:
        """Run a function that may call any method of the outer units."""
        for unit in reversed(self._units):
            model_calls = partial(_as_forward_pass, unit, model_calls, partial(self._before_gather, unit))
        before = torch.get_default_dtype()
        # As Lightning's "-true" precisions do. An adapter casts to it where weights have several types.
        torch.set_default_dtype(self.dtype or before)
        try:
            return model_calls()
        finally:
            torch.set_default_dtype(before)

    @contextmanager
    def announcing(self, announce: Callable[[int], None]) -> Iterator[None]:
        """Have ``announce`` given a unit's number before that unit gathers its weights."""

        def forward(unit: Any, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._before_gather(unit)
            return real(*args, **kwargs)

        with ExitStack() as undo:
            undo.enter_context(patch.object(self, "_announce", announce))
            for unit in self._all_units:
                if is_a(unit, FSDP1):
                    undo.enter_context(patch.object(unit, "forward", partial(forward, unit, unit.forward)))
                elif unit not in self._units:  # an outer unit is gathered already
                    undo.enter_context(unit.register_forward_pre_hook(self._before_gather, prepend=True))
            yield

    def _before_gather(self, unit: nn.Module, *_: object) -> None:
        self._announce(self._all_units.index(unit))

    def reshard(self) -> None:
        """Free the gathered weights, which a root would keep for a backward pass."""
        for part in self._model.modules():
            if is_a(part, FSDP2):
                part.reshard()  # type: ignore[operator]


def _outer_units(module: nn.Module, is_outermost: bool = True) -> Iterator[Any]:
    """The sharded modules whose other methods a policy may call, outermost first.

    The blocks in a list and torch's own layers are called, and gather for themselves.
    """
    if is_a(module, FSDP1, FSDP2):
        inner = module.module if is_a(module, FSDP1) else module
        kind = next(parent for parent in type(inner).__mro__ if "fsdp" not in parent.__module__.split("."))
        if is_outermost or not kind.__module__.startswith("torch.nn."):
            yield module
        is_outermost = False
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        for child in module.children():
            yield from _outer_units(child, is_outermost)


def _as_forward_pass(unit: Any, model_calls: Callable[[], Any], before_gather: Callable[[], None]) -> Any:
    """Have FSDP take ``model_calls`` for the unit's forward pass. Its real one may be called inside."""
    results: list[Any] = []

    def gather_again(gathered: list[nn.Parameter], *_: Any) -> None:
        if any(now is not then for now, then in zip(unit.parameters(), gathered, strict=True)):
            before_gather()
        unit.unshard()

    def in_place_of_forward(*_: Any) -> None:
        undo.close()
        # Without these, a real forward pass would free the weights as it ends.
        if is_a(unit, FSDP1):
            undo.enter_context(patch.object(unit, "forward", unit.module.__call__))
        else:
            undo.enter_context(unit.register_forward_hook(partial(gather_again, list(unit.parameters()))))
        with undo:
            results.append(model_calls())  # not returned, as FSDP would cast it

    with ExitStack() as undo:
        if is_a(unit, FSDP1):
            # Below the user's hooks, which expect an output.
            undo.enter_context(patch.object(unit.module, "_call_impl", in_place_of_forward))
            unit.forward(torch.empty(0))
        else:
            undo.enter_context(patch.object(unit, _METHOD, in_place_of_forward, create=True))
            # From where this torch keeps FSDPModule: it has moved between versions.
            home = next(parent.__module__ for parent in type(unit).__mro__ if parent.__name__ == FSDP2)
            import_module(home).register_fsdp_forward_method(unit, _METHOD)
            getattr(unit, _METHOD)(torch.empty(0))
    return results[0]


class Lockstep(Generic[T]):
    """Wraps a call of a sharded model. A rank that has run out of work repeats its first call until all have."""

    def __init__(
        self, model_call: Callable[..., T], model: ShardedModel, distributed: DistributedContext, device: torch.device
    ) -> None:
        self._model_call, self._model, self._rank, self._device = model_call, model, distributed.rank, device
        self._spare: Any = None

    @contextmanager
    def calls(self) -> Iterator[Callable[..., T]]:
        """Gives the function to call. Every rank must enter it, inside ``DistributedContext.gather``."""
        try:
            yield self._work
        except (OutOfStep, StoppedByPeer):
            raise
        except Exception:
            self._any_has_work(has_work=False, has_failed=True)
            raise
        while self._any_has_work(has_work=False):
            self._call(map_tensors(torch.clone, self._spare))

    def _work(self, *arguments: Any) -> T:
        if self._spare is None:
            self._spare = map_tensors(torch.clone, arguments)
        self._any_has_work(has_work=True)
        return self._call(arguments)

    def _any_has_work(self, has_work: bool, has_failed: bool = False) -> bool:
        """Ask all ranks. One that has never had work is sent another's arguments to repeat."""
        flags = torch.tensor([has_work * (self._rank + 1), self._spare is None, has_failed], device=self._device)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        last_working, is_spare_wanted, any_failed = flags.tolist()
        if any_failed and not has_failed:
            raise StoppedByPeer
        if last_working and is_spare_wanted and not any_failed:
            sent = [map_tensors(torch.Tensor.cpu, self._spare)]
            dist.broadcast_object_list(sent, src=last_working - 1)
            self._spare = self._spare or map_tensors(lambda value: value.to(self._device), sent[0])
        return bool(last_working)

    def _call(self, arguments: tuple[Any, ...]) -> T:
        try:
            with self._model.announcing(self._require_same_unit):
                result = self._model_call(*arguments)
            self._require_same_unit(_END)
        except Exception as error:
            raise OutOfStep(error) from None
        return result

    def _require_same_unit(self, number: int) -> None:
        """Raise on every rank unless all go on to this unit. One that gathered alone would wait for ever."""
        ends = torch.tensor([number, -number], device=self._device)
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        if ends.sum().item():
            raise InputError(
                "Under FSDP every rank must pass through the same sharded layers in each call of the policy, but here "
                "they depend on the data, as where a head decodes until an end token. Decode a fixed number of steps "
                "and cut the result afterwards, or evaluate whole checkpoints with `lightning-vla-eval watch`."
            )
