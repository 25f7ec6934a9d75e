"""The Trainer's validation loop owns the schedule: this lends one where there is none, and adds a last turn."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_vla_eval.callback.patches import Patches, is_a
from lightning_vla_eval.evaluation.isolation import kept_generators

# These would drop accumulated gradients, or call an `eval()` that has side effects.
_TRAINING_STATE_HOOKS = ("on_validation_model_zero_grad", "on_validation_model_eval", "on_validation_model_train")
_LOOP_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end")


class _NoBatches:
    """A lent loop's data. No batch means no call to hooks that expect real ones, and no draw from any generator."""

    def __init__(self, source: Any, limit: int | float) -> None:
        self.source, self.limit = source, limit

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _nothing(*_: Any, **__: Any) -> None:
    """A hook that does nothing, and that pickles."""


def _loop(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop


def is_lent(trainer: Trainer) -> bool:
    return isinstance(_loop(trainer)._data_source.instance, _NoBatches)


def lend_loop(trainer: Trainer, module: LightningModule, patches: Patches) -> None:
    """Give a module that lacks a validation step or validation data a loop without batches."""
    loop = _loop(trainer)
    source = loop._data_source
    base = next(parent for parent in reversed(type(module).__mro__) if parent.__name__ == "LightningModule")
    has_step = is_overridden("validation_step", module, base)
    if (has_step and source.is_defined()) or trainer.limit_val_batches == 0:
        return
    # Lightning runs the loop only for a module with a step. Where it has one, its hooks expect that step's outputs.
    for hook in (*_TRAINING_STATE_HOOKS, *(_LOOP_HOOKS if has_step else ["validation_step"])):
        patches.set(module, hook, _nothing)
    run = loop.run

    def run_without_trace() -> Any:
        with kept_generators(trainer.strategy.root_device):  # other callbacks' hooks run in it too
            return run()

    patches.set(loop, "run", run_without_trace)
    patches.set(source, "instance", _NoBatches(copy.copy(source), trainer.limit_val_batches))
    patches.set(trainer, "limit_val_batches", 1.0)
    patches.set(trainer, "num_sanity_val_steps", 0)  # some progress bars cannot end a check that had no batch


def include_empty_ranks(trainer: Trainer, patches: Patches) -> None:
    """Lightning skips the loop on a rank whose loader has length 0, and the other ranks would wait for it."""
    loop = _loop(trainer)
    setup_data = loop.setup_data

    def setup_with_a_turn() -> None:
        setup_data()
        loop._max_batches = [max(1, count) for count in loop._max_batches]

    patches.set(loop, "setup_data", setup_with_a_turn)


def validation_data(trainer: Trainer) -> list[Any]:
    """The Trainer's validation loaders."""
    source, combined = _loop(trainer)._data_source, _loop(trainer)._combined_loader
    if is_lent(trainer):
        source, combined = source.instance.source, None
    if combined is None and source.is_defined():
        combined = source.dataloader()
    return flatten_loaders(combined)


def has_batches(trainer: Trainer) -> bool:
    """Whether this rank's validation loop would run."""
    with kept_generators(trainer.strategy.root_device):
        return is_lent(trainer) or any(sized_len(loader) != 0 for loader in validation_data(trainer))


def rewind(trainer: Trainer) -> None:
    """Start the loop's data again where it is its own iterator: the held-out pass has moved it on."""
    loop = _loop(trainer)
    if any(
        isinstance(getattr(loader, "dataset", loader), Iterator) for loader in flatten_loaders(loop._combined_loader)
    ):
        with kept_generators(trainer.strategy.root_device):
            iter(loop._data_fetcher)


def batch_limit(trainer: Trainer) -> int | None:
    """The Trainer's limit on validation batches, where that is a number."""
    limit = _loop(trainer)._data_source.instance.limit if is_lent(trainer) else trainer.limit_val_batches
    return limit if isinstance(limit, int) else None


def flatten_loaders(loaders: Any) -> list[Any]:
    """A loader, or a collection of loaders, as a list. A list of anything else is one loader of ready batches."""
    if loaders is None:
        return []
    if is_a(loaders, "CombinedLoader"):
        return list(loaders.flattened)
    members = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(members, list | tuple) and all(map(_is_loader, members)):
        return list(members)
    return [loaders]


def _is_loader(member: Any) -> bool:
    is_batch = isinstance(member, list | tuple) or hasattr(member, "keys") or hasattr(member, "shape")
    return hasattr(member, "__iter__") and not is_batch


def is_last_batch(trainer: Trainer) -> bool:
    """Whether ``max_steps`` or ``max_epochs`` ends training after the present batch."""
    if trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs:
        return True
    return 0 <= trainer.max_steps <= trainer.global_step


def force_validation(trainer: Trainer, undo: ExitStack) -> None:
    """Have the Trainer validate after its last batch, so that the last weights get a score of their own."""
    fit_loop, changes = trainer.fit_loop, Patches()
    if fit_loop.epoch_loop._should_check_val_fx(fit_loop._data_fetcher):  # type: ignore[arg-type]
        if trainer.world_size == 1:  # by a clock, ranks could disagree
            return
    else:
        undo.enter_context(kept_generators(trainer.strategy.root_device))
    undo.callback(changes.undo)
    changes.set(trainer, "should_stop", True)
    # Each of these would overrule the flag, and has no further effect on a run that is over.
    changes.set(fit_loop, "min_epochs", 0)
    changes.set(fit_loop.epoch_loop, "min_steps", None)
    if trainer.check_val_every_n_epoch != 1:
        changes.set(trainer, "check_val_every_n_epoch", None)


def resume_from_forced_validation(trainer: Trainer, patches: Patches) -> None:
    """Have it pass for a scheduled one. At an epoch's end, Lightning would otherwise train on to reach one."""
    epoch_loop = trainer.fit_loop.epoch_loop
    is_due, step = epoch_loop._should_check_val_fx, trainer.global_step

    def is_due_or_resumed(fetcher: Any) -> bool:
        return (epoch_loop.restarting and trainer.global_step == step) or is_due(fetcher)

    patches.set(epoch_loop, "_should_check_val_fx", is_due_or_resumed)
