"""Loads a checkpoint into a module, and finds what shows that the weights are not the ones meant."""

import re
from typing import Any

import torch

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import listed
from lightning_vla_eval.policy.checkpoints import warn_if_marked
from lightning_vla_eval.policy.loading_checks import loading_cautions, untrained
from lightning_vla_eval.policy.unpickling import members
from lightning_vla_eval.policy.weights import unloaded_weights
from lightning_vla_eval.records.recipes import as_recipe, differing_settings
from lightning_vla_eval.study.checkpoints import Checkpoint, UnusableCheckpoint


class MisfitCheckpoint(UnusableCheckpoint):
    """A checkpoint of another model than the config's."""


def restore(module: Any, data: Any, checkpoint: Checkpoint, contents: dict[str, Any]) -> list[str]:
    """Load a checkpoint's contents into the module and the data module. Returns the cautions."""
    module.on_load_checkpoint(contents)
    try:
        module.load_state_dict(contents["state_dict"], strict=module.strict_loading)
        cautions = loading_cautions(module, contents, checkpoint.path)
    except InputError as error:
        raise MisfitCheckpoint(str(error)) from None
    except RuntimeError as error:
        raise MisfitCheckpoint(
            f"{checkpoint.path} does not fit the config's model. {' '.join(str(error).split())}"
        ) from None
    if data is not None and type(data).__qualname__ in contents:
        data.load_state_dict(contents[type(data).__qualname__])
    for part, key in ((module, "hyper_parameters"), (data, "datamodule_hyper_parameters")):
        trained, now = as_recipe(contents.get(key, {})), as_recipe(dict(getattr(part, "hparams", {})))
        cautions += [
            f"The run was trained with {name}={trained[name]!r}, but is scored with the config's {now[name]!r}."
            for name in differing_settings([trained, now])
            if name in trained and name in now
        ]
    return cautions


def check_loaded(module: Any, contents: dict[str, Any]) -> list[str]:
    """The cautions for a module that the user's own function has loaded from these contents."""
    parts = {key: value for key, value in contents.items() if not re.search("optim|hyper_parameters", str(key))}
    cautions = untrained(contents)
    warn_if_marked(contents, "the checkpoint", cautions.append)
    if names := unloaded_weights(module, {name: leaf for name, leaf in members(parts) if torch.is_tensor(leaf)}):
        cautions.append(
            f"The loading function left {len(names)} of the model's tensors unlike any in the checkpoint "
            f"({listed(names, 4)}), so they seem not to be loaded. Load with strict=True to see the missing keys."
        )
    return cautions
