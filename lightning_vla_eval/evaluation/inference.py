"""Where and how a policy runs, and how it leaves no trace on the training around it."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm

from lightning_vla_eval._arguments import is_a
from lightning_vla_eval._rng import isolate_globals, seed_globals
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.fsdp import FSDP1, FSDP2, Lockstep, ShardedModel
from lightning_vla_eval.policy.batches import map_tensors
from lightning_vla_eval.policy.protocol import Policy, check_policy, device_of, dtype_of, networks_of

T = TypeVar("T")
CPU = torch.device("cpu")
#: ``with progress(description, total) as advance: advance(1)``
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], object]]]
_ABSENT = object()
_SECONDS_BETWEEN_LINES = 30.0


def can_redraw() -> bool:
    """Whether stderr is a terminal or a notebook, and not a log file or a pipe."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith(("ipykernel", "marimo"))


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """A ``Progress``: a bar once the work has taken a second, or in a log a plain line now and then."""
    if can_redraw():
        with tqdm(desc=description, total=total, delay=1.0, leave=False, dynamic_ncols=True) as bar:
            yield bar.update
        return
    start = shown = time.monotonic()
    done = 0

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
            shown, share = now, f"{done}/{total}" if total else done
            print(f"{description}: {share} in {tqdm.format_interval(now - start)}", file=sys.stderr, flush=True)

    yield advance


def no_progress(description: str, total: int | None) -> AbstractContextManager[Callable[[int], object]]:
    """A ``Progress`` that shows nothing."""
    return nullcontext(lambda _: None)


@dataclass(frozen=True)
class InferenceContext:
    """What a policy's calls run in. A Trainer gives one; without one, it follows from the policy's weights.

    Attributes:
        dtype: what floating inputs are cast to, or None to leave them.
        networks: put in eval mode during an evaluation.
        sharded: the model, where FSDP has sharded it.
        autocast: entered around model calls, and around nothing else.
        transfer: ``transfer(loader_index, batch)`` brings a held-out batch to the device, in place of :meth:`move`.
        progress: shows how far the work has come.

    Example:
        >>> InferenceContext(torch.device("cpu"), torch.float64).move({"state": torch.zeros(1)})
        {'state': tensor([0.], dtype=torch.float64)}
    """

    device: torch.device
    dtype: torch.dtype | None = None
    networks: Sequence[nn.Module] = ()
    sharded: ShardedModel | None = None
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    transfer: Callable[[int, Any], Any] | None = None
    progress: Progress = no_progress

    @classmethod
    def of(cls, policy: Policy, model: nn.Module | None = None, **fields: Any) -> "InferenceContext":
        """Follow the policy's networks, and the ``model`` that holds them. ``fields`` are taken as given."""
        networks = [*networks_of(policy), *([] if model is None else [model])]
        shards = (each for each in networks[::-1] if any(is_a(part, FSDP1, FSDP2) for part in each.modules()))
        sharded = next(map(ShardedModel, shards), None)
        fields = {"device": device_of(networks), "dtype": dtype_of(networks)} | fields
        fields |= {"dtype": sharded.dtype} if sharded and sharded.dtype else {}
        return cls(networks=networks, sharded=sharded, **fields)

    def call(self, model_calls: Callable[[], T]) -> T:
        """Run a function that calls the model."""
        with self.autocast():
            return self.sharded.call(model_calls) if self.sharded else model_calls()

    def in_lockstep(
        self, model_call: Callable[..., T], distributed: DistributedContext
    ) -> AbstractContextManager[Callable[..., T]]:
        """Gives the function to use in place of ``model_call``, which keeps the ranks of a sharded model in step."""
        if self.sharded and distributed.size > 1:
            return Lockstep(model_call, self.sharded, distributed, self.device).calls()
        return nullcontext(model_call)

    def move(self, batch: Any) -> Any:
        """A batch on the device, with its floating tensors in ``dtype``."""
        return map_tensors(lambda value: self.upload(value, self.dtype if value.is_floating_point() else None), batch)

    def upload(self, value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor on the device. A blocking copy to a GPU would first wait for all that is queued there."""
        return value.to(self.device, dtype, non_blocking=self.device.type == "cuda")

    @contextmanager
    def evaluating(self, policy: Policy) -> Iterator[None]:
        """Run a policy in eval mode, and leave the networks and the RNG state as they were found."""
        check_policy(policy)
        with isolate_rng(self.device), eval_mode(self.networks[::-1]):
            if callable(reset := getattr(policy, "reset", None)):
                reset()
            yield
        if self.sharded:
            self.sharded.reshard()


@contextmanager
def isolate_rng(device: torch.device = CPU) -> Iterator[None]:
    """Restore the RNG state of Python, NumPy, torch and the device afterwards."""
    cpu = torch.get_rng_state()
    backend = None if device.type == "cpu" else getattr(torch, device.type)
    where = () if device.type == "mps" else (device,)
    on_device = backend.get_rng_state(*where) if backend else None
    try:
        with isolate_globals():
            yield
    finally:
        torch.set_rng_state(cpu)
        if backend:
            backend.set_rng_state(on_device, *where)


def seed_rng(seed: int, device: torch.device = CPU) -> None:
    """Seed what ``isolate_rng`` restores, and no more: ``torch.manual_seed`` would reach every GPU."""
    seed_globals(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    elif device.type != "cpu":
        backend = getattr(torch, device.type)
        with backend.device(device):
            backend.manual_seed(seed)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Use at most ``count`` threads for a while."""
    before = torch.get_num_threads()
    with ExitStack() as undo:
        if count < before:
            torch.set_num_threads(count)
            undo.callback(torch.set_num_threads, before)
        yield


@contextmanager
def eval_mode(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Run as after ``eval()`` and without gradients, then put each submodule back exactly as it was.

    ``train()`` alone would not: it wakes frozen parts, and layers that merge weights in ``eval()`` do not get the
    same bits back.
    """
    with ExitStack() as undo:
        for network in networks:
            modules = list(network.modules())
            undo.callback(_set_modes, modules, [module.training for module in modules])
            if network.training and any(part.training and _has_own_modes(type(part)) for part in modules):
                changes = undo.enter_context(ExitStack())
                _call_undoably(network.eval, modules, changes)
                undo.callback(_call_undoably, network.train, modules, changes)  # for state that is kept elsewhere
            _set_modes(modules, [False] * len(modules))
        # Not inference mode: a cache that the model fills here may be used in training later.
        with torch.no_grad():
            yield


def _has_own_modes(kind: type[nn.Module]) -> bool:
    """Whether ``eval()`` may do more than set a flag, as it does where it swaps or merges weights."""
    return not (kind.train.__module__.startswith("torch.nn.") and kind.eval is nn.Module.eval)


def _set_modes(modules: Sequence[nn.Module], modes: Sequence[bool]) -> None:
    for module, is_training in zip(modules, modes, strict=True):
        if module.training != is_training:
            module.training = is_training


def _call_undoably(method: Callable[[], object], modules: Sequence[nn.Module], undo: ExitStack) -> None:
    """Call a method, and note in ``undo`` how to revert what it did to tensors and to the modules' attributes."""
    before = [dict(vars(module)) for module in modules]
    with _TensorChanges(undo):
        method()
    for attributes, earlier in zip(map(vars, modules), before, strict=True):
        undo.callback(attributes.update, {k: v for k, v in earlier.items() if attributes.get(k, _ABSENT) is not v})


class _TensorChanges(TorchFunctionMode):
    """Copies a tensor to the host just before it is changed in place, so that untouched weights cost no memory."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, tensor = getattr(function, "__name__", ""), args[0] if args else None
        if isinstance(tensor, Tensor) and name in ("__set__", "requires_grad_"):
            attribute = function.__self__.__name__ if name == "__set__" else "requires_grad"
            self._undo.callback(setattr, tensor, attribute, getattr(tensor, attribute))
        elif isinstance(tensor, Tensor) and (name == "__setitem__" or (name.endswith("_") and name[0] != "_")):
            self._undo.callback(tensor.data.copy_, tensor.detach().to(CPU, copy=True))
        return function(*args, **(kwargs or {}))
