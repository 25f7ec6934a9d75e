"""Loads a checkpoint into a module, and finds what shows that the weights are not the ones meant."""

from typing import Any

import torch

from lightning_vla_eval.analysis.success import listed
from lightning_vla_eval.policy.batches import leaves
from lightning_vla_eval.policy.checkpoints import warn_if_marked
from lightning_vla_eval.policy.weights import unloaded_weights
from lightning_vla_eval.records.recipes import as_recipe, differing_settings
from lightning_vla_eval.study.checkpoints import Checkpoint, UnusableCheckpoint


class MisfitCheckpoint(UnusableCheckpoint):
    """A checkpoint of another model than the config's."""


def restore(module: Any, data: Any, checkpoint: Checkpoint, contents: dict[str, Any]) -> list[str]:
    """Load a checkpoint's contents into the module and the data module. Returns the cautions."""
    module.on_load_checkpoint(contents)
    try:
        odd_keys = module.load_state_dict(contents["state_dict"], strict=module.strict_loading)
    except RuntimeError as error:
        raise MisfitCheckpoint(
            f"{checkpoint.path} does not fit the config's model. {' '.join(str(error).split())}"
        ) from None
    if data is not None and type(data).__qualname__ in contents:
        data.load_state_dict(contents[type(data).__qualname__])
    cautions = _partly_loaded(module, checkpoint, *odd_keys) if odd_keys else []
    for part, key in ((module, "hyper_parameters"), (data, "datamodule_hyper_parameters")):
        trained, now = as_recipe(contents.get(key, {})), as_recipe(dict(getattr(part, "hparams", {})))
        cautions += [
            f"The run was trained with {name}={trained[name]!r}, but is scored with the config's {now[name]!r}."
            for name in differing_settings([trained, now])
            if name in trained and name in now
        ]
    return cautions + _untrained(contents)


def check_loaded(module: Any, contents: dict[str, Any]) -> list[str]:
    """The cautions for a module that the user's own function has loaded from these contents."""
    parts = {key: value for key, value in contents.items() if "optim" not in str(key)}
    cautions = _untrained(contents)
    warn_if_marked(contents, "the checkpoint", cautions.append)
    if names := unloaded_weights(module, (leaf for _, leaf in leaves(parts) if torch.is_tensor(leaf))):
        cautions.append(
            f"The loading function left {len(names)} of the model's tensors unlike any in the checkpoint "
            f"({listed(names, 4)}), so they seem not to be loaded. Load with strict=True to see the missing keys."
        )
    return cautions


def _partly_loaded(module: Any, checkpoint: Checkpoint, missing: list[str], unexpected: list[str]) -> list[str]:
    """Without ``strict_loading``, a checkpoint may leave out a pretrained part, but must still be of this model."""
    frozen = {name for name, weight in module.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    needed, size = [name for name in missing if name not in frozen], sum(each.numel() for each in module.parameters())
    facts = [
        f"{what} {listed(names, 4)}"
        for what, names in (("lacks", missing), ("has the unexpected", unexpected))
        if names
    ]
    is_other_size = checkpoint.branch.recipe.get("trainer.parameters", size) != size
    if (missing and unexpected) or (needed and (is_other_size or len(missing) == len(module.state_dict()))):
        raise MisfitCheckpoint(f"{checkpoint.path} does not fit the config's model: it {' and '.join(facts)}.")
    # Where training logged scores, comparing with those shows whether it matters.
    if (needed or unexpected) and not checkpoint.logged.get("scores"):
        return [f"Not all weights were loaded, as strict_loading is off: the checkpoint {' and '.join(facts)}."]
    return []


def _untrained(contents: dict[str, Any]) -> list[str]:
    if contents.get("averaging_state", {}).get("n_averaged") == 0:
        return ["The checkpoint holds an average of weights that had not started, which is the untrained model."]
    if contents.get("global_step") == 0 and contents.get("optimizer_states"):
        return ["The checkpoint was saved before the first optimizer step, so its run has not trained it."]
    return []
