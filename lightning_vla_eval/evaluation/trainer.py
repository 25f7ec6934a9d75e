"""Runs a LightningModule's policy as a Trainer runs a validation step, for the callback and for saved checkpoints.

It uses only the public attributes of a Trainer, of either namespace, and so imports neither.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_vla_eval.evaluation import inference
from lightning_vla_eval.evaluation.inference import InferenceContext
from lightning_vla_eval.policy.protocol import Policy, check_policy, dtype_of

NAMESPACES = ("lightning.pytorch.", "pytorch_lightning.")
_DEFAULT_HOMES = (".core.hooks", ".core.module", ".callbacks.callback")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class NoBatches:
    """The data of a dummy validation loop. With no batch, no hook is called that expects a real one."""

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def is_automatic(action_scale: object) -> bool:
    """Whether a callback's ``action_scale`` is left at its default. It may be an array."""
    return isinstance(action_scale, str) and action_scale == "auto"


def overrides(owner: object, *hooks: str) -> bool:
    """Whether any of these hooks does something other than Lightning's default, by a subclass or on the instance."""
    homes = (getattr(method, "__module__", None) or "" for hook in hooks if (method := getattr(owner, hook)))
    return any(not (home.startswith(NAMESPACES) and home.endswith(_DEFAULT_HOMES)) for home in homes)


@contextmanager
def module_policy(
    trainer: Any, make_policy: Callable[[Any], Policy] | None
) -> Iterator[tuple[Policy, InferenceContext]]:
    """Gives the module's policy in eval mode, and its context. It is built anew each time, as it may copy weights."""
    module, precision, stage = trainer.lightning_module, trainer.precision_plugin, trainer.state.stage
    if make_policy is None and not hasattr(module, "configure_eval_policy"):
        raise TypeError(
            "VLAEvalCallback needs a policy: pass policy=lambda module: FlowPolicy(...), or define "
            f"configure_eval_policy() on {type(module).__name__}."
        )
    cast_to = precision.convert_input(torch.zeros(0, dtype=torch.float32)).dtype
    # As in Lightning, a data module's hook takes the place of the module's.
    data = trainer.datamodule
    owners = [data if data is not None and overrides(data, hook) else module for hook in _TRANSFER_HOOKS]
    trainer.validating = True  # also in the start-up check, since batch hooks ask
    try:
        with inference.isolate_rng(module.device), inference.eval_mode([module]):
            policy = make_policy(module) if make_policy else module.configure_eval_policy()
            check_policy(policy)
            yield (
                policy,
                InferenceContext.of(
                    policy,
                    trainer.strategy.model or module,
                    device=module.device,
                    dtype=dtype_of([module]) if cast_to == torch.float32 else cast_to,
                    autocast=precision.val_step_context,
                    transfer=partial(_transfer, trainer, owners, any(map(overrides, owners, _TRANSFER_HOOKS))),
                    progress=partial(_progress, trainer),
                ),
            )
    finally:
        trainer.state.stage = stage


def _transfer(trainer: Any, owners: list[Any], has_hooks: bool, loader: int, batch: Any) -> Any:
    """Take a batch through the hooks that a validation batch passes."""
    batch, device = trainer.precision_plugin.convert_input(batch), trainer.strategy.root_device
    # Lightning's transfer looks at each string of a batch, which takes long even where nothing can move.
    if has_hooks or device.type != "cpu":
        batch = owners[0].on_before_batch_transfer(batch, loader)
        batch = owners[2].on_after_batch_transfer(owners[1].transfer_batch_to_device(batch, device, loader), loader)
    return batch


def _progress(trainer: Any, description: str, total: int | None) -> AbstractContextManager[Callable[[int], object]]:
    """Show progress in the style of the Trainer's own bar. Two live displays would fight, so a rich one gets a row."""
    bar = trainer.progress_bar_callback
    display = getattr(bar, "progress", None)
    # In a log, a rich display shows nothing until it closes.
    if display is not None and (display.console.is_terminal or display.console.is_jupyter):
        return _rich_row(display, description, total)
    is_shown = getattr(bar, "is_enabled", False) and trainer.is_global_zero
    return (inference.progress_bar if is_shown else inference.no_progress)(description, total)


@contextmanager
def _rich_row(display: Any, description: str, total: int | None) -> Iterator[Callable[[int], object]]:
    # One row is used again and again: Lightning finds its own rows by position, so none may be removed.
    rows = [task.id for task in display.tasks if task.fields.get("is_evaluation")]
    row = rows[0] if rows else display.add_task(description, total=1, visible=False, is_evaluation=True)
    display.reset(row, total=total or float("inf"), description=description, visible=True, is_evaluation=True)
    try:
        yield partial(display.advance, row)
    finally:
        display.update(row, visible=False)
