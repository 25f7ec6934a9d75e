"""The held-out pass, on a Trainer's data."""

import warnings
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_vla_eval.callback.keys import BY_TASK, Mode, held_out_modes, task_keys
from lightning_vla_eval.callback.monitors import reads_keys_with
from lightning_vla_eval.callback.patches import has_stock_hooks
from lightning_vla_eval.callback.settings import Settings
from lightning_vla_eval.callback.validation_loop import batch_limit, flatten_loaders, validation_data
from lightning_vla_eval.evaluation.episodes import TrainingEpisodes
from lightning_vla_eval.evaluation.example import Example, default_unpack
from lightning_vla_eval.evaluation.held_out import HeldOutResult, are_scored_apart, score_held_out, score_names
from lightning_vla_eval.evaluation.held_out_set import HeldOutSet
from lightning_vla_eval.evaluation.isolation import kept_generators
from lightning_vla_eval.evaluation.overlap import shares_examples
from lightning_vla_eval.evaluation.placement import Placement
from lightning_vla_eval.evaluation.progress import Progress
from lightning_vla_eval.evaluation.survey import Survey, survey
from lightning_vla_eval.evaluation.team import Team
from lightning_vla_eval.policy.batches import leaves
from lightning_vla_eval.policy.protocol import Policy

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_FLATTERED = "so the val/ scores will look better than they are. Hold out whole episodes, as split_by_episode does."


class HeldOutPart:
    """It reads no data before it is first used: a module makes its loaders after the callback's ``setup``."""

    def __init__(
        self, settings: Settings, trainer: Trainer, module: LightningModule, team: Team, progress: Progress
    ) -> None:
        self._settings, self._trainer, self._module = settings, trainer, module
        self._team, self._progress = team, progress
        self._reported: set[str] = set()
        self.training_episodes = TrainingEpisodes()

    def __bool__(self) -> bool:
        return bool(self._loaders)

    def modes(self, policy: Policy) -> dict[str, Mode]:
        count = len(self._loaders)
        modes = held_out_modes(score_names(policy, self._settings.breakdown), count)
        # Only reading the data tells the tasks, so that is left until a monitor asks for one.
        for index, found in enumerate(self._surveys if reads_keys_with(self._trainer, BY_TASK) else ()):
            if are_scored_apart(found.tasks):
                modes |= dict.fromkeys(task_keys(found.tasks, index, count).values(), "min")
        return modes

    def check(self, policy: Policy, placement: Placement) -> None:
        """Score one batch of each loader."""
        for data in self._sets:
            options: dict[str, Any] = {"max_batches": 1, "breakdown": self._settings.breakdown}
            self._look_over(score_held_out(policy, data, self._settings.num_samples, placement, **options))

    def score(self, policy: Policy, placement: Placement) -> list[HeldOutResult]:
        results = []
        for index, data in enumerate(self._sets):
            breakdown, draws = self._settings.breakdown, self._settings.num_samples
            if self._settings.scale_by_data:
                breakdown = replace(breakdown, scale=self._surveys[index].deviations)
            results.append(score_held_out(policy, data, draws, placement, self._progress, breakdown=breakdown))
            self._look_over(results[-1])
        return results

    def first_observation(self) -> Any:
        return next((example.observation for data in self._sets[:1] for example, _ in islice(data, 1)), None)

    def check_for_training_data(self) -> None:
        training = flatten_loaders(self._trainer.train_dataloader)
        with kept_generators(self._module.device):
            if self._team.rank == 0 and any(shares_examples(a, b) for a in self._loaders for b in training):
                self._report("overlap", f"The held-out set shares examples with the training set, {_FLATTERED}")

    @cached_property
    def _loaders(self) -> list[Any]:
        if self._settings.max_examples == 0:
            return []
        if self._settings.dataloader is not None:
            return flatten_loaders(self._settings.dataloader)
        return validation_data(self._trainer)

    @cached_property
    def _sets(self) -> list[HeldOutSet]:
        return [
            HeldOutSet(
                loader,
                partial(self._read, loader=index),
                max_examples=self._settings.max_examples,
                seed=self._settings.seed,
                max_batches=batch_limit(self._trainer),
                team=self._team,
                progress=self._progress,
            )
            for index, loader in enumerate(self._loaders)
        ]

    @cached_property
    def _surveys(self) -> list[Survey]:
        return [survey(data) for data in self._sets]

    def _read(self, batch: Any, loader: int) -> Example:
        """Take a batch through the hooks that a validation batch passes."""
        if isinstance(batch, Example) and self._settings.unpack is None:
            batch = dict(vars(batch))  # Lightning moves no frozen dataclass
        movable = [leaf for _, leaf in leaves(batch) if hasattr(leaf, "to")]
        batch, device = self._trainer.precision_plugin.convert_input(batch), self._trainer.strategy.root_device
        # Lightning's transfer looks at each string of a batch, which takes long even where nothing moves.
        if not self._has_stock_hooks or any(getattr(leaf, "device", None) != device for leaf in movable):
            batch = self._module._on_before_batch_transfer(batch, dataloader_idx=loader)
            batch = self._trainer.strategy.batch_to_device(batch, dataloader_idx=loader)
        example = (self._settings.unpack or default_unpack)(batch)
        if not isinstance(example, Example):
            raise TypeError(f"unpack must return an Example(observation, actions), got {type(example).__name__}.")
        target = _before_rounding(example.actions, [leaf for leaf in movable if isinstance(leaf, Tensor)])
        return example if target is example.actions else replace(example, actions=target)

    @cached_property
    def _has_stock_hooks(self) -> bool:
        owners = self._module, getattr(self._trainer, "datamodule", None) or self._module
        return all(has_stock_hooks(owner, _TRANSFER_HOOKS) for owner in owners)

    def _look_over(self, result: HeldOutResult) -> None:
        if result.scores["sample_spread"] == 0:
            self._report(
                "equal samples",
                f"All {self._settings.num_samples} samples of each observation are identical. That is right for a "
                "regression head; any other is ignoring its noise, or being given zeros.",
            )
        if shared := self.training_episodes.among(result.episodes):
            self._report(
                "overlap",
                f"{len(shared)} of the {len(result.episodes)} held-out episodes, such as episode_index "
                f"{min(shared, key=str)}, also turn up in training, {_FLATTERED}",
            )

    def _report(self, kind: str, message: str) -> None:
        if self._team.rank == 0 and kind not in self._reported:
            self._reported.add(kind)
            warnings.warn(message, stacklevel=2)


def _before_rounding(actions: Tensor, uncast: list[Tensor]) -> Tensor:
    """The target as the data holds it. ``bf16-true`` rounds the whole batch, and 2048 +/- 3 would become 2048."""
    target = actions
    for original in reversed(uncast):
        is_alike = original.shape == actions.shape and original.is_floating_point()
        if is_alike and original.element_size() > actions.element_size():
            wide = original.to(actions.device, torch.float32, non_blocking=actions.is_cuda)
            # Chosen on the device, so that the host need not wait for it.
            target = wide.where(wide.to(actions.dtype).isclose(actions, 0, 0, equal_nan=True).all(), target)
    return target
