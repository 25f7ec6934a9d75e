"""Loads checkpoints safely, and warns where one does not hold the weights that were scored."""

import os
import warnings
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

#: Set in a checkpoint whose ``state_dict`` does not hold the weights that were scored.
OTHER_WEIGHTS_SCORED = "lightning_vla_eval_scored_other_weights"


def load_checkpoint(path: str | os.PathLike[str], lazy: bool = False) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, without running any code from the file.

    Args:
        path: the file.
        lazy: memory-map it, so that only the tensors that are used are read, and do not warn about its weights.
    """
    checkpoint = torch.load(str(path), map_location="cpu", weights_only=True, mmap=lazy and zipfile.is_zipfile(path))
    if not lazy:
        warn_if_marked(checkpoint, path)
    return checkpoint


def warn_if_marked(checkpoint: Mapping[str, Any], path: object, warn: Callable[[str], object] = warnings.warn) -> None:
    """Warn where the callback found that a checkpoint lacks the weights that it scored."""
    if checkpoint.get(OTHER_WEIGHTS_SCORED):
        warn(
            f"The state_dict of {path} does not hold the weights that VLAEvalCallback scored. An EMA callback may "
            "validate on averaged weights and save the raw ones: load its average to get the scored policy, or use "
            "Lightning's WeightAveraging, which saves it."
        )
