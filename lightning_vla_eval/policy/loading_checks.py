"""Finds what shows that a module has not got a checkpoint's trained weights, for the callback and the commands."""

from collections.abc import Mapping
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.checkpoints import callback_state, origin_of


def loading_cautions(module: Any, checkpoint: Mapping[str, Any], path: object) -> list[str]:
    """The cautions for a LightningModule that has loaded a checkpoint.

    Raises:
        InputError: where the checkpoint is of another model, which only ``strict_loading`` being off has let pass.
    """
    return [*([] if module.strict_loading else _partly_loaded(module, checkpoint, path)), *untrained(checkpoint)]


def untrained(checkpoint: Mapping[str, Any]) -> list[str]:
    """A caution where a checkpoint says that its weights have not been trained."""
    if checkpoint.get("averaging_state", {}).get("n_averaged") == 0:
        return ["The checkpoint holds an average of weights that had not started, which is the untrained model."]
    if checkpoint.get("global_step") == 0 and checkpoint.get("optimizer_states"):
        return ["The checkpoint was saved before the first optimizer step, so its run has not trained it."]
    return []


def _partly_loaded(module: Any, checkpoint: Mapping[str, Any], path: object) -> list[str]:
    """A checkpoint may leave out a pretrained part, but must still be of this model."""
    saved, own, weights = checkpoint["state_dict"], module.state_dict(), dict(module.named_parameters())
    missing, unexpected = [name for name in own if name not in saved], [name for name in saved if name not in own]
    # Those who leave out frozen weights often leave out their buffers too.
    trained = {name.rpartition(".")[0] for name, weight in weights.items() if weight.requires_grad}
    frozen = {name.rpartition(".")[0] for name in weights} - trained
    needed = [
        name
        for name in missing
        if name.rpartition(".")[0] not in frozen and getattr(weights.get(name), "requires_grad", True)
    ]
    facts = " and ".join(
        f"{what} {', '.join(names[:3])}{' and more' * (len(names) > 3)}"
        for what, names in (("lacks", missing), ("has the unexpected", unexpected))
        if names
    )
    origin, size = origin_of(checkpoint), sum(each.numel() for each in weights.values())
    is_other_size = origin and origin.branch.recipe.get("trainer.parameters", size) != size
    if (missing and unexpected) or (needed and (is_other_size or len(missing) == len(own))):
        raise InputError(f"{path} does not fit the model: it {facts}.")
    # Where the run logged scores for these weights, comparing with those shows whether it matters.
    logged = callback_state(checkpoint, None).get("logged", {})
    if (needed or unexpected) and not (logged.get("scores") and logged.get("step") == checkpoint.get("global_step")):
        return [f"Not all weights were loaded, as strict_loading is off: the checkpoint {facts}."]
    return []
