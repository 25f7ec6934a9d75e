"""Records which run and branch a Trainer is on, in its checkpoints, and gives the run a folder of its own."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import is_a
from lightning_vla_eval.callback import _lightning
from lightning_vla_eval.callback.recipe import GROUP_RATES, recipe_of
from lightning_vla_eval.policy.checkpoints import ORIGIN, origin_of
from lightning_vla_eval.records import Origin
from lightning_vla_eval.records.files import RUNS_FOLDER

_TRACKERS: dict[int, "RunTracker"] = {}


class RunTracker:
    """Follows one call of ``fit`` or ``validate``. All who ask for a Trainer's tracker get the same one.

    Attributes:
        seed: the training seed of a new run.
        settings: further entries for the recipe.
        parent, step: the origin and the step of the weights that the call starts from, where they are known.
    """

    def __init__(self, trainer: Any, seed: int | None, undo: ExitStack) -> None:
        self._trainer, self.seed, self.step = trainer, seed, trainer.global_step
        self.settings: dict[str, Any] = {}
        self.parent: Origin | None = None
        # Lightning calls no callback for a checkpoint of weights alone, but the strategy sees every one.
        _lightning.wrap(trainer.strategy, "save_checkpoint", self._save_checkpoint, undo)
        _lightning.wrap(trainer.strategy, "load_checkpoint", self._load_checkpoint, undo)

    @classmethod
    def of(cls, trainer: Any, seed: int | None, undo: ExitStack) -> "RunTracker":
        """The Trainer's tracker. The first call makes it, and it lasts until that ``undo`` is closed."""
        if id(trainer) not in _TRACKERS:
            _TRACKERS[id(trainer)] = cls(trainer, seed, undo)
            undo.callback(_TRACKERS.pop, id(trainer))
        return _TRACKERS[id(trainer)]

    @cached_property
    def origin(self) -> Origin:
        """This call's run and branch. Read it only once any checkpoint has been loaded and the data set up."""
        parent, recipe = self.parent, recipe_of(self._trainer) | self.settings
        if self._trainer.state.fn != "fit":  # it may score other weights at the same step, so it is a run of its own
            new = Origin.new(parent.training_seed, parent.branch.recipe) if parent else Origin.new(self.seed, recipe)
            return replace(new, branch=replace(new.branch, is_training=False))
        if parent is None:
            return Origin.new(self.seed, recipe)
        # The seed and the rates that the run began with cannot be read from the Trainer any more.
        loaded = {
            key: value for key, value in parent.branch.recipe.items() if key.endswith((GROUP_RATES, "seed_everything"))
        }
        return parent.continued(self.step, recipe | loaded)

    @cached_property
    def folder(self) -> Path:
        """The run's folder: the one in which ``ModelCheckpoint`` makes its own, where there is a logger."""
        trainer, folder = self._trainer, None
        if is_a(logger := trainer.logger, "TensorBoardLogger", "CSVLogger"):
            folder = logger.log_dir
        elif logger is not None and logger.version not in (None, ""):
            version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
            folder = f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{version}"
        if folder and _is_local(folder):
            return Path(folder)
        return Path(
            trainer.default_root_dir if _is_local(trainer.default_root_dir) else ".", RUNS_FOLDER, self.origin.run
        )

    def _save_checkpoint(self, save: Callable, checkpoint: dict, filepath: Any, *args: Any, **kwargs: Any) -> None:
        origin = self.origin if self._trainer.state.fn == "fit" else self.parent
        if origin and self._trainer.is_global_zero:
            way = os.path.relpath(self.folder.resolve(), Path(filepath).resolve().parent)
            checkpoint[ORIGIN] = origin.as_dict() | {"folder": way}
        save(checkpoint, filepath, *args, **kwargs)

    def _load_checkpoint(self, load: Callable, *args: Any, **kwargs: Any) -> dict:
        checkpoint = load(*args, **kwargs)
        self.parent, self.step = origin_of(checkpoint), checkpoint.get("global_step", 0)
        # A learning-rate or batch-size finder saves and loads a checkpoint before the run has started.
        vars(self).pop("origin", None)
        return checkpoint


def _is_local(folder: object) -> bool:
    return "://" not in str(folder)  # a remote store cannot be appended to
