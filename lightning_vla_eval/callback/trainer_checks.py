"""Trainer set-ups under which the callback cannot do its job."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_vla_eval.callback.patches import is_a

_UNSUPPORTED = ("DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy")


def check_trainer(trainer: Trainer, names: Sequence[str | None]) -> None:
    """``names`` are those of all its ``VLAEvalCallback`` objects."""
    if is_a(trainer.strategy, *_UNSUPPORTED):
        raise ValueError(
            f"VLAEvalCallback does not run under {type(trainer.strategy).__name__}. Use DDP or FSDP, or evaluate the "
            "saved checkpoints with `lightning-vla-eval watch`."
        )
    strategy: Any = trainer.strategy
    if is_a(strategy, "ModelParallelStrategy") and (size := strategy.device_mesh["tensor_parallel"].size()) > 1:
        raise ValueError(
            f"VLAEvalCallback gives each rank other episodes, which a tensor_parallel_size of {size} cannot take. Pass "
            f"ModelParallelStrategy(data_parallel_size={trainer.world_size}, tensor_parallel_size=1), or evaluate the "
            "saved checkpoints with `lightning-vla-eval watch`."
        )
    if trainer.limit_val_batches == 0:
        raise ValueError(
            "Trainer(limit_val_batches=0) turns validation off, so VLAEvalCallback would never run. Remove it. "
            "To play rollouts alone, pass max_examples=0 to the callback."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"Each VLAEvalCallback of a Trainer needs a name of its own, got {list(names)}.")


def check_validation_runs(has_batches: bool) -> None:
    if not has_batches:
        raise ValueError(
            "The validation data is empty, so Lightning skips validation and VLAEvalCallback would never run. "
            "Give it data, or remove val_dataloader: the callback then brings a loop of its own."
        )
