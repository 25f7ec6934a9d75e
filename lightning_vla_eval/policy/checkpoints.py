"""Loads checkpoints without running code from them, and reads what the callback has put in them."""

import os
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from lightning_vla_eval.policy import unpickling
from lightning_vla_eval.records import Origin

#: Set in a checkpoint whose ``state_dict`` does not hold the weights that were scored.
OTHER_WEIGHTS_SCORED = "lightning_vla_eval_scored_other_weights"
#: The key of a checkpoint's ``Origin``, and of the way to its run's ``folder``. One of weights alone has it too.
ORIGIN = "lightning_vla_eval_origin"


def load_checkpoint(path: str | os.PathLike[str], lazy: bool = False) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, without running any code from the file. Objects in it become placeholders.

    Args:
        path: the file.
        lazy: memory-map it, so that only the tensors that are used are read, and do not warn about its weights.
    """
    load = partial(torch.load, str(path), map_location="cpu", mmap=lazy and zipfile.is_zipfile(path))
    try:
        checkpoint = load(weights_only=True)
    except pickle.UnpicklingError:  # not the error for a TorchScript archive, which torch.load would run
        checkpoint = load(weights_only=False, pickle_module=unpickling)
    if not lazy:
        warn_if_marked(checkpoint, path)
    return checkpoint


def callback_state(checkpoint: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """What the callback with this name stored in a checkpoint, or else any other of ours."""
    states = {str(key): state for key, state in checkpoint.get("callbacks", {}).items() if Origin.from_dict(state)}
    named = [state for key, state in states.items() if key.endswith(repr({"name": name}))]
    return next(iter([*named, *states.values()]), {})


def origin_of(checkpoint: Mapping[str, Any], name: str | None = None) -> Origin | None:
    """The run and the branch that a checkpoint records, if it does."""
    return Origin.from_dict(checkpoint.get(ORIGIN)) or Origin.from_dict(callback_state(checkpoint, name))


def warn_if_marked(checkpoint: Mapping[str, Any], path: object, warn: Callable[[str], object] = warnings.warn) -> None:
    """Warn where the callback found that a checkpoint lacks the weights that it scored."""
    if checkpoint.get(OTHER_WEIGHTS_SCORED):
        warn(
            f"The state_dict of {path} does not hold the weights that VLAEvalCallback scored. An EMA callback may "
            "validate on averaged weights and save the raw ones: load its average to get the scored policy, or use "
            "Lightning's WeightAveraging, which saves it."
        )
