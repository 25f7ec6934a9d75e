"""Checks on the shapes and types of a metric's arguments."""

import torch
from torch import Tensor


def check_samples(samples: Tensor, target: Tensor, least: int = 1) -> None:
    check_tensors(samples=samples, target=target)
    if samples.ndim < 2 or samples.shape[:1] + samples.shape[2:] != target.shape:
        expected = ", ".join(map(str, (*target.shape[:1], "S", *target.shape[1:])))
        raise ValueError(
            f"For a target of shape {tuple(target.shape)}, expected samples of shape ({expected}), "
            f"got {tuple(samples.shape)}."
        )
    if samples.shape[1] < least:
        raise ValueError(f"Expected at least {least} samples for each observation, got {samples.shape[1]}.")


def check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}.")
        if tensor.ndim == 0 or tensor.is_complex():
            raise ValueError(
                f"{name} must be real and have a batch dimension, got {tensor.dtype} {tuple(tensor.shape)}."
            )


def full_mask(mask: Tensor, target: Tensor) -> Tensor:
    """A mask over leading dimensions, expanded to the target's shape."""
    check_tensors(mask=mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, True where a value counts, got {mask.dtype}.")
    if mask.shape != target.shape[: mask.ndim]:
        raise ValueError(
            f"mask must have the target's shape {tuple(target.shape)} or a leading part of it, got {tuple(mask.shape)}."
        )
    return mask.to(target.device).reshape(*mask.shape, *[1] * (target.ndim - mask.ndim)).expand_as(target)
