"""How each LeRobot policy is sampled, from a preprocessed batch to chunks in the model's space."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_vla_eval.policy.adapters import HeadAdapter, SamplerPolicy
from lightning_vla_eval.policy.batches import map_tensors
from lightning_vla_eval.policy.lerobot.flows import Batch, pi0_head, pi05_head, smolvla_head

#: Where policies with a history keep all cameras, stacked.
_CAMERAS = "observation.images"


def head_for(policy: Any) -> HeadAdapter:
    """By exact class: a subclass may sample in another way, so it goes through its public sampler."""
    kind = type(policy)
    make = _HEADS.get(kind.__name__) if kind.__module__.startswith("lerobot.") else None
    return make(policy) if make else SamplerPolicy(partial(_predict, policy), fold=False)


def _act_head(policy: Any) -> SamplerPolicy:
    """ACT draws nothing at inference, so its one chunk is every sample."""
    return SamplerPolicy(lambda chunks: chunks, encode=partial(_predict, policy))


def _tdmpc_head(policy: Any) -> SamplerPolicy:
    """TD-MPC's plan has time first."""
    return SamplerPolicy(lambda batch: _predict(policy, batch).transpose(0, 1), fold=False)


def _diffusion_head(policy: Any) -> SamplerPolicy:
    config, model = policy.config, policy.diffusion
    now = config.n_obs_steps - 1

    def encode(batch: Batch) -> Tensor:
        return model._prepare_global_conditioning(_windows(config, batch))

    def sample(condition: Tensor, noise: Tensor) -> Tensor:
        horizon = model.conditional_sample(len(condition), global_cond=condition, noise=noise)
        return horizon[:, now : now + config.n_action_steps]

    return SamplerPolicy(sample, encode=encode, noise_shape=(config.horizon, *config.action_feature.shape))


def _predict(policy: Any, batch: Batch) -> Tensor:
    """One call of the public sampler, which may change its batch, and may read its queues in place of it."""
    batch = map_tensors(torch.clone, batch)
    policy.reset()
    queues = getattr(policy, "_queues", None) or {}
    if observed := [key for key in queues if key.startswith("observation")]:
        windows = _windows(policy.config, batch)
        for key in observed:
            queues[key].extend(windows[key].unbind(dim=1))
            batch[key] = windows[key][:, -1]
    try:
        output = policy.predict_action_chunk(batch)
    finally:
        policy.reset()
    return output["action"] if isinstance(output, Mapping) else output


def _windows(config: Any, batch: Batch) -> Batch:
    """The features as ``(B, T, ...)``, and the cameras as ``(B, T, N, 3, H, W)``."""
    windows = {
        key: batch[key] if batch[key].ndim > 1 + len(feature.shape) else batch[key][:, None]
        for key, feature in config.input_features.items()
        if key in batch
    }
    if config.image_features:
        windows[_CAMERAS] = torch.stack([windows[key] for key in config.image_features], dim=2)
    return windows


_HEADS: dict[str, Callable[[Any], HeadAdapter]] = {
    "SmolVLAPolicy": smolvla_head,
    "PI0Policy": pi0_head,
    "PI05Policy": pi05_head,
    "DiffusionPolicy": _diffusion_head,
    "ACTPolicy": _act_head,
    "TDMPCPolicy": _tdmpc_head,
}
