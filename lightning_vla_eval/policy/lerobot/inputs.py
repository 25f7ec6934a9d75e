"""Brings a dataset's batch and a rollout's observation to one form, and refuses what is neither."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_vla_eval._arguments import InputError, check_choice

STATE = "observation.state"
#: Resizing may overshoot [0, 1] a little. Bytes as floats and normalised pixels go further.
_PIXEL_SLACK = 0.3


class Inputs:
    """Reads the features that a policy needs out of raw batches.

    Args:
        config: the LeRobot policy's.
        renamed: the preprocessor's map from the batches' names to the policy's.
        absent_cameras: cameras in the config that the batches lack.
    """

    def __init__(self, config: Any, renamed: Mapping[str, str], absent_cameras: Collection[str]) -> None:
        self._cameras = list(config.image_features)
        for camera in absent_cameras:
            check_choice("camera", camera, self._cameras)
        self._raw_names = {name: raw for raw, name in renamed.items()}
        self._ranks = {key: 1 + len(feature.shape) for key, feature in config.input_features.items()}
        #: When each feature is read, in control steps from now.
        self._times = {
            key: _times_of(config, key)
            for key in config.input_features
            if key not in absent_cameras and ".empty_camera_" not in key
        }
        #: The cameras whose range has been looked at. On a GPU that makes the host wait, so it is done once.
        self.checked: set[str] = set()
        self.history = 1 - min([0, *(min(times) for times in self._times.values())])

    def read(self, batch: Any) -> dict[str, Tensor]:
        """Float features, with a time dimension only where the policy reads more than the present."""
        _check_raw(batch)
        features = {}
        for key in self._times:
            name = self._name_in(batch, key)
            values = self._at_times(key, name, batch[name], is_from_dataset=f"{name}_is_pad" in batch)
            features[name] = self._pixels(name, values) if key in self._cameras else at_least_float32(values)
        return features

    def padding(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """The ``_is_pad`` masks of the features with a history: True for steps before the episode began."""
        masks, names = {}, {key: self._name_in(batch, key) for key in self._times}
        for key, name in names.items():
            if len(past := _past(self._times[key])) == 1:
                continue
            if (given := batch.get(f"{name}_is_pad")) is not None:
                masks[f"{name}_is_pad"] = given[:, : len(past)]
            elif batch[name].shape[1] == self.history:
                windows = [batch[each] for key, each in names.items() if batch[each].ndim > self._ranks[key]]
                masks[f"{name}_is_pad"] = _leading_repeats(windows, self.history)[:, [time - 1 for time in past]]
        return masks

    def _pixels(self, name: str, images: Tensor) -> Tensor:
        if images.shape[-3] > 4:
            raise InputError(f"Expected {name!r} with its channels first, (B, 3, H, W), got {tuple(images.shape)}.")
        if images.dtype == torch.uint8:
            return images.to(torch.float32) / 255
        if images.shape[-3] == 3 and (images.is_cpu or name not in self.checked):  # one channel is depth, in metres
            _check_range(name, images)
            self.checked.add(name)
        return at_least_float32(images)

    def _name_in(self, batch: Mapping[str, Any], key: str) -> str:
        raw = self._raw_names.get(key, key)
        for name in (raw, key):
            if isinstance(batch.get(name), Tensor):
                return name
        given = [name for name, value in batch.items() if name.startswith("observation") and isinstance(value, Tensor)]
        kind, otherwise = "feature", ""
        if key in self._cameras:
            kind, otherwise = "camera", f" If it was trained without that camera, pass absent_cameras=[{key!r}]."
        raise InputError(
            f"The policy reads the {kind} {raw!r}, but the batch has {given}. Rename it with the preprocessor's "
            f"rename_map, or with Rollouts(prepare=...).{otherwise}"
        )

    def _at_times(self, key: str, name: str, values: Tensor, is_from_dataset: bool) -> Tensor:
        times, past = self._times[key], _past(self._times[key])
        steps = values.shape[1] if values.ndim == self._ranks[key] + 1 else None
        if values.ndim == self._ranks[key] and len(past) == 1:
            return values
        if steps == self.history and not (is_from_dataset and steps == len(times)):
            chosen = values[:, [time - 1 for time in past]]
        elif steps == len(times):
            chosen = values[:, : len(past)]  # a world model's data also holds the future
        else:
            raise InputError(
                f"Expected {name!r} with a batch dimension and the steps {list(times)}, got {tuple(values.shape)}. "
                "Give the dataset delta_timestamps=resolve_delta_timestamps(policy.config, metadata)."
            )
        return chosen[:, 0] if len(past) == 1 else chosen


def _times_of(config: Any, key: str) -> Sequence[int]:
    """The control steps, from now, at which the policy reads a feature."""
    kind = "image" if key in config.image_features else "state" if key == STATE else None
    own = getattr(config, f"{kind}_observation_delta_indices", None) if kind else None
    return own or config.observation_delta_indices or [0]


def _past(times: Sequence[int]) -> list[int]:
    return [time for time in times if time <= 0]


def _leading_repeats(windows: list[Tensor], steps: int) -> Tensor:
    """``(B, steps)``: where a rollout has repeated its first observation to fill the window."""
    same = [(each[:, 1:] == each[:, :-1]).flatten(2).all(dim=2) for each in windows if each.shape[1] == steps]
    repeats = torch.stack(same).all(dim=0).cumprod(dim=1).bool()
    return torch.cat([repeats, torch.zeros_like(repeats[:, :1])], dim=1)


def _check_raw(batch: Any) -> None:
    if not isinstance(batch, Mapping):
        raise TypeError(f"LeRobotPolicy expects a dict in LeRobot's keys, got {type(batch).__name__}.")
    # Every LeRobot preprocessor adds the first two.
    marks = [key for key in ("info", "next.truncated") if key in batch]
    if len(marks) == 2 or "observation.language.tokens" in batch:
        raise InputError(
            "LeRobotPolicy expects the dataset's raw batches, but this one has been through a preprocessor, and "
            "would be normalised twice. Call the preprocessor in training_step, not in the dataset, collate_fn, "
            "a batch transfer hook or Rollouts(prepare=...)."
        )


def at_least_float32(values: Tensor) -> Tensor:
    """Cast half precision to float32, as the processors would cast their statistics to the values' type."""
    return values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_floating_point() else values


def _check_range(name: str, images: Tensor) -> None:
    low, high = (bound.item() for bound in torch.aminmax(images))
    if low < -_PIXEL_SLACK or high > 1 + _PIXEL_SLACK:
        raise InputError(
            f"Expected {name!r} as uint8 or as floats in [0, 1], got values in [{low:.3g}, {high:.3g}]. "
            "LeRobotPolicy takes raw images, and runs the preprocessor itself."
        )
