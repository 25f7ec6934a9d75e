"""A private copy of a policy's processors for each batch."""

import copy
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.lerobot.inputs import at_least_float32


def check_processors(preprocessor: Any, postprocessor: Any) -> None:
    """Refuse anything but LeRobot's preprocessor and postprocessor, in that order."""
    from lerobot.processor import DataProcessorPipeline, UnnormalizerProcessorStep

    for name, pipeline in (("preprocessor", preprocessor), ("postprocessor", postprocessor)):
        if not isinstance(pipeline, DataProcessorPipeline):
            raise TypeError(f"Expected the {name} of make_pre_post_processors, got {type(pipeline).__name__}.")
    if any(isinstance(step, UnnormalizerProcessorStep) for step in preprocessor.steps):
        raise InputError(
            "The preprocessor unnormalises. Expected (policy, preprocessor, postprocessor), in that order."
        )


def rename_map(preprocessor: Any) -> dict[str, str]:
    """The preprocessor's map from a raw batch's names to the policy's."""
    return {raw: name for step in preprocessor.steps for raw, name in getattr(step, "rename_map", {}).items()}


class Processors:
    """Maps one batch, and its actions, to and from the model's space.

    LeRobot's steps keep state, such as the joint positions that relative actions start from. With a copy for each
    batch, neither training nor another batch can change it, and the user's own steps stay as they were.
    """

    def __init__(self, preprocessor: Any, postprocessor: Any, batch: Mapping[str, Any], device: torch.device) -> None:
        from lerobot.processor.image_augmentation_processor import ImageAugmentationProcessorStep

        _check_instruction(preprocessor, batch)
        copies = {id(step): _copy_for(step, device) for step in (*preprocessor.steps, *postprocessor.steps)}
        for step in copies.values():
            vars(step).update({name: copies[id(link)] for name, link in vars(step).items() if id(link) in copies})
        self._pre, self._post = copy.copy(preprocessor), copy.copy(postprocessor)
        for pipeline in (self._pre, self._post):
            steps = (copies[id(step)] for step in pipeline.steps)
            pipeline.steps = [step for step in steps if not isinstance(step, ImageAugmentationProcessorStep)]
        self._batch = batch

    def observation(self) -> dict[str, Any]:
        """The preprocessed batch."""
        # An action of None would count as given where a policy asks `"action" in batch`.
        return {key: value for key, value in self._preprocess({}).items() if value is not None}

    def to_model(self, actions: Tensor) -> Tensor:
        """Map ``(B, H, A)`` actions in the dataset's units to the model's space."""
        return self._preprocess({"action": at_least_float32(actions)})["action"]

    def from_model(self, samples: Tensor) -> Tensor:
        """Map ``(B, S, H, A)`` back, a sample at a time: LeRobot's steps would broadcast four dimensions wrongly."""
        return torch.stack([self._post(chunks) for chunks in at_least_float32(samples).unbind(dim=1)], dim=1)

    def _preprocess(self, more: dict[str, Tensor]) -> dict[str, Any]:
        self._pre.reset()
        return self._pre({**self._batch, **more})


def _check_instruction(preprocessor: Any, batch: Mapping[str, Any]) -> None:
    if "task" not in batch and any(getattr(step, "task_key", None) == "task" for step in preprocessor.steps):
        raise InputError(f"The policy reads its instructions from 'task', but the batch has only {list(batch)}.")


def _copy_for(step: Any, device: torch.device) -> Any:
    from lerobot.processor import DeviceProcessorStep

    if isinstance(step, DeviceProcessorStep):
        return replace(step, device=str(device))  # Lightning moves the policy, but not its config
    twin = copy.copy(step)  # shares tokenizers and statistics
    vars(twin).update(
        {name: copy.copy(value) for name, value in vars(step).items() if isinstance(value, list | dict | deque)}
    )
    return twin
