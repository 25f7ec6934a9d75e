"""From a batch of observations to the maps that a policy server reads, one for each row."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.batches import is_text_column, map_leaves, row_count

Row = dict[str, Any]
_IMAGES = "observation.image"
_OPENPI_SIZE = 224
_LIBERO_KEYS = ("observation.images.image", "observation.images.image2", "observation.state", "task")


def rows_of(observation: Any) -> list[Row]:
    """Each row of a batch, with NumPy arrays for its tensors and ``(H, W, 3)`` uint8 for its images."""
    if not isinstance(observation, Mapping) or (count := row_count(observation)) is None:
        raise InputError(
            "A RemotePolicy takes a dict of tensors and lists of strings that have one batch size, got a "
            f"{type(observation).__name__} that is not."
        )
    batch = {
        key: _as_bytes(key, value) if isinstance(value, Tensor) and _is_image(key, value) else value
        for key, value in observation.items()
    }
    batch = map_leaves(lambda leaf: _as_array(leaf) if isinstance(leaf, Tensor) else leaf, batch)

    def entry(index: int, leaf: Any) -> Any:
        return leaf[index] if is_text_column(leaf) or np.ndim(leaf) else leaf

    return [map_leaves(partial(entry, index), batch) for index in range(count)]


def plain(row: Row) -> Row:
    """The observation under its own keys, but for the instruction, which openpi calls ``prompt``."""
    return {"prompt" if key == "task" else key: value for key, value in row.items()}


def openpi_libero(row: Row) -> Row:
    """What openpi's LIBERO models read. The suite's ``openpi`` preset has already turned the images."""
    if missing := [key for key in _LIBERO_KEYS if key not in row]:
        raise InputError(f"The openpi_libero inputs need {', '.join(missing)}, but the observation has {list(row)}.")
    scene, wrist, state, task = (row[key] for key in _LIBERO_KEYS)
    return {
        "observation/image": padded(scene, _OPENPI_SIZE),
        "observation/wrist_image": padded(wrist, _OPENPI_SIZE),
        "observation/state": state,
        "prompt": task,
    }


def padded(image: np.ndarray, size: int) -> np.ndarray:
    """An ``(H, W, 3)`` uint8 image, scaled to fit a square and centred on black, with the pixels that openpi gets.

    Example:
        >>> padded(np.full((1, 2, 3), 9, np.uint8), 4)[:, 0, 0].tolist()
        [0, 9, 9, 0]
    """
    if image.ndim != 3 or image.shape[2] != 3:
        raise InputError(f"Expected one RGB image for each observation, got the shape {image.shape}.")
    # Not ImageOps.pad, which rounds the sides and the margins where openpi cuts them off.
    shrink = max(image.shape[:2]) / size
    height, width = (int(side / shrink) for side in image.shape[:2])
    top, left = (size - height) // 2, (size - width) // 2
    square = np.zeros((size, size, 3), np.uint8)
    scaled = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    square[top : top + height, left : left + width] = np.asarray(scaled)
    return square


def _is_image(key: object, value: Tensor) -> bool:
    return str(key).startswith(_IMAGES) and value.ndim >= 4


def _as_bytes(key: str, images: Tensor) -> Tensor:
    if images.is_floating_point():
        if images.min() < 0 or images.max() > 1:
            raise InputError(f"{key} must lie in [0, 1] or be uint8: a server normalises its images itself.")
        images = images.float().mul(255).round().to(torch.uint8)
    return images.movedim(-3, -1) if images.shape[-3] in (1, 3) else images


def _as_array(value: Tensor) -> np.ndarray:
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


PRESETS: dict[str, Callable[[Row], Row]] = {"plain": plain, "openpi_libero": openpi_libero}
