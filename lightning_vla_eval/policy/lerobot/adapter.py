"""A LeRobot policy and its two processors as one Policy."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.policy.adapters import FlowPolicy
from lightning_vla_eval.policy.batches import map_tensors
from lightning_vla_eval.policy.lerobot.heads import head_for
from lightning_vla_eval.policy.lerobot.inputs import Inputs
from lightning_vla_eval.policy.lerobot.processors import Processors, check_processors, rename_map
from lightning_vla_eval.policy.protocol import device_of, dtype_of


@dataclass(frozen=True)
class _Context:
    """An encoded batch of ``rows`` observations, with the processors that hold its state."""

    encoded: Any
    processors: Processors
    rows: int


class LeRobotPolicy:
    """A :class:`Policy` made of a LeRobot policy and its two processors. It needs the ``lerobot`` extra.

    It takes a LeRobot dataset's raw batches, or a rollout's observations, and gives actions in the dataset's units. For
    SmolVLA, pi0 and pi05 it gives the velocity loss too. docs/lerobot.md has the details.

    Args:
        policy: a LeRobot policy, or a module that wraps one.
        preprocessor, postprocessor: from ``make_pre_post_processors``, as used in training.
        absent_cameras: cameras in the config that the policy was trained without. Any other must be in each batch.
        max_rows: how many chunks are drawn in one call, at most, unless the batch alone has more. It bounds memory.

    Example:
        >>> pre, post = make_pre_post_processors(model.config, dataset_stats=metadata.stats)  # doctest: +SKIP
        >>> policy = LeRobotPolicy(model, pre, post)  # doctest: +SKIP
        >>> policy.sample_chunks(policy.encode(batch), num_samples=8).shape  # (B, S, H, A)  # doctest: +SKIP
        torch.Size([32, 8, 50, 7])
    """

    def __init__(
        self,
        policy: nn.Module,
        preprocessor: Any,
        postprocessor: Any,
        *,
        absent_cameras: Collection[str] = (),
        max_rows: int = 64,
    ) -> None:
        self._policy = _unwrapped(policy)
        check_processors(preprocessor, postprocessor)
        check_count("max_rows", max_rows)
        absent = [absent_cameras] if isinstance(absent_cameras, str) else absent_cameras
        self._inputs = Inputs(self._policy.config, rename_map(preprocessor), absent)
        self._head, self._pipelines, self._max_rows = head_for(self._policy), (preprocessor, postprocessor), max_rows
        self.history, self.noise_shape = self._inputs.history, self._head.noise_shape
        self.ensemble = getattr(self._policy.config, "temporal_ensemble_coeff", None)
        if isinstance(self._head, FlowPolicy):
            self.velocities = self._velocities

    def networks(self) -> list[nn.Module]:
        """The LeRobot policy, which is the one module behind this adapter."""
        return [self._policy]

    def reset(self) -> None:
        """Empty the LeRobot policy's queues, and check the images' range again at the next batch."""
        self._policy.reset()
        self._inputs.checked.clear()

    def read_inputs(self, observation: Mapping[str, Any]) -> dict[str, Tensor]:
        """The features that the policy reads, in one form whether they come from a dataset or a rollout."""
        return self._inputs.read(observation)

    def encode(self, observation: Mapping[str, Any]) -> _Context:
        """Preprocess a raw batch, and run the part of the model that all samples share."""
        features, networks = self.read_inputs(observation), self.networks()
        batch = {**observation, **features, **self._inputs.padding(observation)}
        batch.pop("action", None)
        if "task" in batch and not isinstance(batch["task"], str):
            batch["task"] = list(batch["task"])  # LeRobot ends a prompt with its newline only in a list
        processors = Processors(*self._pipelines, batch, device_of(networks))
        dtype = dtype_of(networks)
        processed = map_tensors(lambda x: x.to(dtype=dtype) if x.is_floating_point() else x, processors.observation())
        return _Context(self._head.encode(processed), processors, len(next(iter(features.values()))))

    def sample_chunks(self, context: _Context, num_samples: int, noise: Tensor | None = None) -> Tensor:
        """Draw ``(B, S, H, A)`` chunks that start at the present step. ``noise`` is ``(B, S, *noise_shape)``."""
        check_count("num_samples", num_samples)
        if noise is not None and noise.shape[:2] != (context.rows, num_samples):
            raise InputError(f"Expected noise of shape ({context.rows}, {num_samples}, ...), got {tuple(noise.shape)}.")
        at_once, draws = max(1, self._max_rows // context.rows), []
        for start in range(0, num_samples, at_once):
            part = None if noise is None else noise[:, start : start + at_once]
            draws.append(self._head.sample_chunks(context.encoded, min(at_once, num_samples - start), part))
        return context.processors.from_model(torch.cat(draws, dim=1))

    def target_steps(self, demonstrated: torch.Size, sampled: int) -> slice:
        """The steps of a dataset's ``action`` that chunks of ``sampled`` steps are scored against."""
        times = list(self._policy.config.action_delta_indices or [0])
        if len(demonstrated) != 3 or demonstrated[1] != len(times):
            raise InputError(
                f"Expected 'action' of shape (B, {len(times)}, A), for the steps {times[0]} to {times[-1]}, got "
                f"{tuple(demonstrated)}. Give the dataset "
                "delta_timestamps=resolve_delta_timestamps(policy.config, metadata)."
            )
        now = sum(time < 0 for time in times)
        return slice(now, now + sampled)

    def _velocities(
        self, context: _Context, actions: Tensor, noise: Tensor, quantile: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        head: Any = self._head
        return head.velocities(context.encoded, context.processors.to_model(actions).clone(), noise, quantile, mask)


def _unwrapped(module: object) -> Any:
    """The LeRobot policy itself, from inside PEFT's or any other wrapper."""
    if find_spec("lerobot") is None:
        raise ImportError(
            'LeRobot is not installed. Install the `lerobot` extra, on Python 3.12 or newer: pip install ".[lerobot]" '
            "in a checkout of lightning-vla-eval."
        )
    from lerobot.policies.pretrained import PreTrainedPolicy

    if isinstance(module, PreTrainedPolicy):
        return module
    inside = module.modules() if isinstance(module, nn.Module) else ()
    found = [each for each in inside if isinstance(each, PreTrainedPolicy)]
    if len(found) != 1:
        raise TypeError(f"Expected one LeRobot policy, got a {type(module).__name__} that holds {len(found)}.")
    return found[0]
