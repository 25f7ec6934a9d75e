"""Every use of Lightning's private parts, and every patch on a Trainer. The user's module is never patched.

``check_internals`` runs at set-up, so that a Lightning which has changed one of them gives an error at once.
"""

import copy
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from operator import attrgetter
from typing import Any, NoReturn
from unittest.mock import patch

import lightning
import torch
from lightning_utilities.core import overrides as override_checks

from lightning_vla_eval._arguments import InputError, is_a, lightning_namespace
from lightning_vla_eval.evaluation.inference import eval_mode, isolate_rng
from lightning_vla_eval.evaluation.trainer import NoBatches, overrides
from lightning_vla_eval.policy.weights import are_equal, sample_weights

_OF_THE_EPOCH_LOOP = ("_should_check_val_fx", "_batches_that_stepped", "restarting", "val_loop")
_OF_A_VALIDATION_LOOP = (
    "_data_source.instance",
    "_data_source.dataloader",
    "_data_source.is_defined",
    "_max_batches",
    "_results.log",
    "setup_data",
    "run",
)
_OF_A_MONITOR = {
    "ModelCheckpoint": ("_every_n_train_steps", "_train_time_interval", "_save_on_train_epoch_end"),
    "EarlyStopping": ("_check_on_train_epoch_end",),
}
_MODE_HOOKS = ("on_validation_model_eval", "on_validation_model_train")
_START_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
_END_HOOKS = ("on_validation_epoch_end", "on_validation_end")
VALIDATION_HOOKS = (*_START_HOOKS, *_END_HOOKS)


def refuse_changed_lightning(what: str) -> NoReturn:
    """Stop where Lightning does not behave as the callback needs: going on could lose curves or keep stale scores."""
    raise RuntimeError(
        f"VLAEvalCallback does not work with Lightning {lightning.__version__}: {what}. Update lightning-vla-eval, or "
        "install a Lightning from 2.4 to 2.6."
    )


def check_internals(trainer: Any) -> None:
    """Refuse a Lightning that lacks one of the private parts that this file uses."""
    paths = [f"fit_loop.epoch_loop.{name}" for name in _OF_THE_EPOCH_LOOP]
    paths += [
        f"{loop}.{name}" for loop in ("fit_loop.epoch_loop.val_loop", "validate_loop") for name in _OF_A_VALIDATION_LOOP
    ]
    wanted = [(trainer, path) for path in paths] + [(_import(trainer, "trainer.call"), "_call_lightning_module_hook")]
    for kind, names in _OF_A_MONITOR.items():
        wanted += [(each, name) for each in trainer.callbacks if is_a(each, kind) for name in names]
    for owner, path in wanted:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            refuse_changed_lightning(f"its {type(owner).__name__} has no {path}")


def logger_step(trainer: Any) -> int:
    """Where Lightning puts the present validation on a curve. With several optimizers it is not ``global_step``."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def monitor_setting(monitor: Any, name: str) -> Any:
    """An argument of a ``ModelCheckpoint`` or an ``EarlyStopping`` that it keeps to itself."""
    return getattr(monitor, f"_{name}")


def save_at_epoch_end(checkpoint: Any, is_wanted: bool, undo: ExitStack) -> None:
    """Have a ``ModelCheckpoint`` save at each epoch's end, or else at each validation's."""
    undo.enter_context(patch.object(checkpoint, "_save_on_train_epoch_end", is_wanted))


def wrap(owner: object, method: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Until ``undo`` is closed, have each call of a method run ``wrapper(method, *arguments)`` in its place."""
    undo.callback(_Wrapped(owner, method, wrapper).remove)


class _Wrapped:
    """A wrapped method. It is pickled as the plain one, and wrappers of one method may be removed in any order."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any] | None) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._method, self._earlier = getattr(owner, name), vars(owner).get(name)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs) if self._wrapper else self._method(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (self._owner, self._name)

    def remove(self) -> None:
        self._wrapper, attributes = None, vars(self._owner)
        while isinstance(outermost := attributes.get(self._name), _Wrapped) and outermost._wrapper is None:
            attributes[self._name] = outermost._earlier
            if outermost._earlier is None:
                del attributes[self._name]


def show_to_monitors(trainer: Any, key: str, value: float, is_logged: bool) -> None:
    """Give the monitors another value of a key than the loggers have had. ``self.log`` has one for both."""
    if is_logged:  # callback_metrics is filled again from the logged tensors at each access
        trainer.callback_metrics[key].fill_(value)
    else:
        trainer.callback_metrics[key] = torch.tensor(value, device=trainer.strategy.root_device)


class DummyLoop(NoBatches):
    """Gives a validation loop without batches to a module that lacks a validation step or validation data.

    Lightning's schedule, its hooks and its logging then work as for any other module.

    Attributes:
        batch_limit: the Trainer's own ``limit_val_batches``.
    """

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        loop, module = _validation_loop(trainer), trainer.lightning_module
        self._trainer, self._module, self._source = trainer, module, copy.copy(loop._data_source)
        self.batch_limit, self._has_step = trainer.limit_val_batches, overrides(module, "validation_step")
        self._loaders, self._loaded_in_epoch, self._failure = None, -1, ""
        undo.enter_context(patch.object(loop._data_source, "instance", self))
        # Some progress bars cannot end a sanity check that had no batch.
        undo.enter_context(patch.multiple(trainer, limit_val_batches=1.0, num_sanity_val_steps=0))
        wrap(override_checks, "is_overridden", self._is_overridden, undo)
        wrap(_import(trainer, "trainer.call"), "_call_lightning_module_hook", self._call_hook, undo)
        wrap(loop, "run", self._run, undo)
        if module.validation_step is None:  # turned off in this way, it has no signature for Lightning to read
            utilities = _import(trainer, "loops.utilities")
            wrap(utilities, "is_param_in_hook_signature", lambda has, hook, *a, **k: hook and has(hook, *a, **k), undo)
        if trainer.state.fn == "fit" and not trainer.enable_validation:
            refuse_changed_lightning("it runs no validation loop for a module without a validation_step")

    def __reduce__(self) -> Any:
        return NoBatches, ()  # a data module takes its Trainer along to spawned workers

    @staticmethod
    def is_needed(trainer: Any) -> bool:
        """Whether Lightning would skip validation for want of a step or of data."""
        has_loop = (
            overrides(trainer.lightning_module, "validation_step")
            and _validation_loop(trainer)._data_source.is_defined()
        )
        return not has_loop and trainer.limit_val_batches != 0

    def loaders(self) -> Any:
        """The validation data that the loop would have had, loaded again as often as Lightning would."""
        every, epoch = self._trainer.reload_dataloaders_every_n_epochs, self._trainer.current_epoch
        if self._source.is_defined() and (
            self._loaded_in_epoch < 0 or (every and epoch - self._loaded_in_epoch >= every)
        ):
            self._loaders, self._loaded_in_epoch = self._source.dataloader(), epoch
        return self._loaders

    def _is_overridden(self, check: Callable[..., bool], method_name: str, instance: object, parent: type) -> bool:
        return (instance is self._module and method_name == "validation_step") or check(method_name, instance, parent)

    def _call_hook(self, call: Callable[..., Any], trainer: Any, hook: str, *args: Any, **kwargs: Any) -> Any:
        if trainer is not self._trainer or not hook.startswith("on_validation_"):
            return call(trainer, hook, *args, **kwargs)
        # Lightning's own would drop accumulated gradients, or call an `eval()` that is never undone.
        if hook == "on_validation_model_zero_grad" or (hook in _MODE_HOOKS and not overrides(self._module, hook)):
            return None
        if not (self._has_step and hook in _END_HOOKS):
            return call(trainer, hook, *args, **kwargs)
        # The hook expects the outputs of a validation step that has had no data, so what it logs means nothing.
        try:
            with patch.object(_validation_loop(trainer)._results, "log", lambda *_, **__: None):
                return call(trainer, hook, *args, **kwargs)
        except Exception as error:
            self._failure = f"{type(self._module).__name__}.{hook} raised {error!r} after a validation without batches"
            return None

    def _run(self, run: Callable[[], Any]) -> Any:
        may_swap = self._has_step and overrides(self._module, *_START_HOOKS)
        before, self._failure = sample_weights(self._module) if may_swap else None, ""
        modes = eval_mode([self._module] if overrides(self._module, *_MODE_HOOKS) else [])
        with isolate_rng(self._trainer.strategy.root_device), modes:  # other callbacks' hooks run in it too
            outputs = run()
        if self._failure:
            advice = "Give the Trainer validation data, or let the hook do without the outputs of validation_step."
            if before is not None and not are_equal(before, sample_weights(self._module)):
                raise InputError(f"{self._failure}, and left other weights in the module than training had. {advice}")
            warnings.warn(f"{self._failure}, so the rest of that hook is skipped. {advice}", stacklevel=1)
        return outputs


def validation_data(trainer: Any) -> Any:
    """The loaders of the module's own validation loop, which Lightning may not have asked for yet."""
    return (
        _validation_loop(trainer)._data_source.dataloader()
        if trainer.val_dataloaders is None
        else trainer.val_dataloaders
    )


def include_empty_ranks(trainer: Any, undo: ExitStack) -> None:
    """Run the validation loop on a rank whose loader is empty too: the other ranks would wait for it."""
    loop = _validation_loop(trainer)

    def setup_data(setup: Callable[[], None]) -> None:
        setup()
        loop._max_batches = [max(1, count) for count in loop._max_batches]

    wrap(loop, "setup_data", setup_data, undo)


def is_last_batch(trainer: Any) -> bool:
    """Whether ``max_steps`` or ``max_epochs`` ends training after the present batch."""
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return ends_last_epoch or 0 <= trainer.max_steps <= trainer.global_step


def validate_after_last_batch(
    trainer: Any, resumes_from_forced: bool, on_forced: Callable[[], None], undo: ExitStack
) -> None:
    """Force a validation after the last batch where none is scheduled, so that the last weights get a score.

    On resume, treat the forced validation as scheduled, so that Lightning trains no extra batches to reach one.
    """
    epoch_loop, first_step, is_forced = trainer.fit_loop.epoch_loop, trainer.global_step, False

    def should_validate(is_scheduled: Callable[..., bool], *args: Any) -> bool:
        nonlocal is_forced
        if epoch_loop.restarting and trainer.global_step == first_step:
            return resumes_from_forced or is_scheduled(*args)
        is_due = is_scheduled(*args)
        is_forced = not is_due and is_last_batch(trainer)
        return is_due or is_forced

    def run(run_loop: Callable[[], Any]) -> Any:
        if not is_forced:
            return run_loop()
        on_forced()
        with isolate_rng(trainer.strategy.root_device):
            return run_loop()

    wrap(epoch_loop, "_should_check_val_fx", should_validate, undo)
    wrap(epoch_loop.val_loop, "run", run, undo)


def validate_now(trainer: Any, checkpoints: list[Any]) -> None:
    """Run one more validation at the end of training, after which these ``ModelCheckpoint`` objects save."""
    with ExitStack() as undo, isolate_rng(trainer.strategy.root_device):
        for checkpoint in checkpoints:
            save_at_epoch_end(checkpoint, False, undo)
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True


def _validation_loop(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop


def _import(trainer: Any, name: str) -> Any:
    """One of Lightning's Python modules, from the Trainer's namespace."""
    return import_module(f"{lightning_namespace(type(trainer))}.{name}")
