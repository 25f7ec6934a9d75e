"""How each LeRobot policy is sampled, from a preprocessed batch to chunks in the model's space.

SmolVLA, pi0 and pi05 run their backbone once, and its key-value cache serves every sample and the velocity loss.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from lightning_vla_eval._arguments import is_a
from lightning_vla_eval.policy.adapters import FlowPolicy, HeadAdapter, SamplerPolicy
from lightning_vla_eval.policy.batches import map_tensors
from lightning_vla_eval.policy.lerobot.inputs import STATE

Batch = dict[str, Any]
_LANGUAGE = ("observation.language.tokens", "observation.language.attention_mask")
#: Where policies with a history keep all cameras, stacked.
_CAMERAS = "observation.images"
_DDPM_DRAW = "diffusers.schedulers.scheduling_ddpm.randn_tensor"


def head_for(policy: Any) -> HeadAdapter:
    """The adapter that samples a LeRobot policy.

    It goes by the exact class. A subclass may sample in another way, so it gets ``predict_action_chunk``.
    """
    kind = type(policy)
    make = _HEADS.get(kind.__name__) if kind.__module__.startswith("lerobot.") else None
    return make(policy) if make else SamplerPolicy(partial(_predict_chunk, policy), fold=False)


def _act_head(policy: Any) -> SamplerPolicy:
    """ACT draws nothing at inference, so its one chunk is every sample."""
    return SamplerPolicy(lambda chunks: chunks, encode=partial(_predict_chunk, policy))


def _tdmpc_head(policy: Any) -> SamplerPolicy:
    """TD-MPC's plan has time first."""
    return SamplerPolicy(lambda batch: _predict_chunk(policy, batch).transpose(0, 1), fold=False)


def _diffusion_head(policy: Any) -> SamplerPolicy:
    config, model = policy.config, policy.diffusion
    now = config.n_obs_steps - 1

    def encode(batch: Batch) -> Tensor:
        return model._prepare_global_conditioning(_windows(config, batch))

    def sample(condition: Tensor, noise: Tensor) -> Tensor:
        horizon = model.conditional_sample(len(condition), global_cond=condition, noise=noise)
        return horizon[:, now : now + config.n_action_steps]

    def sample_ddpm(condition: Tensor, noise: Tensor) -> Tensor:
        start, *later = noise.unbind(dim=1)
        draws = iter(later)
        # The scheduler takes no noise, and would draw each step's for the whole batch at once.
        with patch(_DDPM_DRAW, lambda shape, generator, device, dtype: next(draws).to(device, dtype)):
            return sample(condition, start)

    shape = (config.horizon, *config.action_feature.shape)
    if is_a(model.noise_scheduler, "DDPMScheduler"):
        return SamplerPolicy(sample_ddpm, encode=encode, noise_shape=(1 + model.num_inference_steps, *shape))
    return SamplerPolicy(sample, encode=encode, noise_shape=shape)


def _predict_chunk(policy: Any, batch: Batch) -> Tensor:
    """Call ``predict_action_chunk`` on a copy of the batch, and fill the queues that it may read instead."""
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


def _smolvla_head(policy: Any) -> FlowPolicy:
    # SmolVLA has its distribution of t in its code, not in its config.
    time = partial(_beta_quantile, alpha=1.5, beta=1.0, scale=0.999, offset=0.001)
    return _flow_head(policy, _encode_smolvla, policy.config.num_steps, time)


def _pi_head(policy: Any, encode: Callable[[Any, Batch], Batch]) -> FlowPolicy:
    config = policy.config
    time = partial(
        _beta_quantile,
        alpha=config.time_sampling_beta_alpha,
        beta=config.time_sampling_beta_beta,
        scale=config.time_sampling_scale,
        offset=config.time_sampling_offset,
    )
    return _flow_head(policy, encode, config.num_inference_steps, time)


def _flow_head(
    policy: Any, encode: Callable[[Any, Batch], Batch], steps: int, time_quantile: Callable[[Tensor], Tensor]
) -> FlowPolicy:
    """A ``FlowPolicy`` on the policy's ``denoise_step``, in its padded action space."""
    config = policy.config
    is_aloha = getattr(config, "adapt_to_pi_aloha", False)

    def pad(actions: Tensor, _: Batch) -> Tensor:
        return policy.prepare_action({"action": policy._pi_aloha_encode_actions_inv(actions) if is_aloha else actions})

    def unpad(x: Tensor, _: Batch) -> Tensor:
        actions = x[..., : config.action_feature.shape[0]]
        return policy._pi_aloha_encode_actions(actions) if is_aloha else actions

    return FlowPolicy(
        partial(_velocity, policy),
        encode=partial(encode, policy),
        noise_shape=(config.chunk_size, config.max_action_dim),
        convention="noise_at_one",
        steps=steps,
        time_quantile=time_quantile,
        to_model=pad,
        from_model=unpad,
    )


def _beta_quantile(quantile: Tensor, alpha: float, beta: float, scale: float, offset: float) -> Tensor:
    """The inverse CDF of the training time, ``Beta(alpha, beta) * scale + offset``."""
    if beta == 1:  # LeRobot's default, for which the host need not wait for the device
        return quantile ** (1 / alpha) * scale + offset
    from scipy.special import betaincinv

    return torch.from_numpy(betaincinv(alpha, beta, quantile.cpu().numpy())).to(quantile) * scale + offset


def _encode_smolvla(policy: Any, batch: Batch) -> Batch:
    batch = policy._prepare_batch(batch | {STATE: batch[STATE].clone()})  # which changes the state in place
    images, language = policy.prepare_images(batch), [batch[key] for key in _LANGUAGE]
    tokens, present, blocks = policy.model.embed_prefix(*images, *language, state=policy.prepare_state(batch))
    return _prefix(policy.model.vlm_with_expert, tokens, present, _attention(present, blocks))


def _encode_pi0(policy: Any, batch: Batch) -> Batch:
    return _encode_paligemma(policy, batch) | {"state": policy.prepare_state(batch)}


def _encode_pi05(policy: Any, batch: Batch) -> Batch:
    return _encode_paligemma(policy, batch, *policy._prepare_memory_states(batch))


def _encode_paligemma(policy: Any, batch: Batch, *memory: Tensor | None) -> Batch:
    from lerobot.policies.common.vla_utils import prepare_attention_masks_4d

    images, language = policy._preprocess_images(batch), [batch[key] for key in _LANGUAGE]
    tokens, present, blocks = policy.model.embed_prefix(*images, *language, *memory)
    backbone = policy.model.paligemma_with_expert
    backbone.paligemma.model.language_model.config._attn_implementation = "eager"  # as its own sampler sets it
    return _prefix(backbone, tokens, present, prepare_attention_masks_4d(_attention(present, blocks)))


def _attention(present: Tensor, blocks: Tensor) -> Tensor:
    from lerobot.policies.common.vla_utils import make_att_2d_masks

    return make_att_2d_masks(present, blocks)


def _prefix(backbone: Any, tokens: Tensor, present: Tensor, attention: Tensor) -> Batch:
    """Run the backbone, for ``denoise_step``'s arguments. The cache is plain tensors, so that its rows can repeat."""
    _, cache = backbone.forward(
        attention_mask=attention, position_ids=present.cumsum(dim=1) - 1, inputs_embeds=[tokens, None], use_cache=True
    )
    return {"prefix_pad_masks": present, "past_key_values": [(layer.keys, layer.values) for layer in cache.layers]}


def _velocity(policy: Any, prefix: Batch, x: Tensor, t: Tensor) -> Tensor:
    from transformers import DynamicCache

    cache = DynamicCache(prefix["past_key_values"])
    return policy.model.denoise_step(**prefix | {"past_key_values": cache}, x_t=x, timestep=t)


_HEADS: dict[str, Callable[[Any], HeadAdapter]] = {
    "SmolVLAPolicy": _smolvla_head,
    "PI0Policy": partial(_pi_head, encode=_encode_pi0),
    "PI05Policy": partial(_pi_head, encode=_encode_pi05),
    "DiffusionPolicy": _diffusion_head,
    "ACTPolicy": _act_head,
    "TDMPCPolicy": _tdmpc_head,
}
