"""SmolVLA, pi0 and pi05: one pass of the backbone, whose keys and values serve every sample and the loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_vla_eval.policy.adapters import FlowPolicy
from lightning_vla_eval.policy.lerobot.inputs import STATE

Batch = dict[str, Any]
_LANGUAGE = ("observation.language.tokens", "observation.language.attention_mask")


def smolvla_head(policy: Any) -> FlowPolicy:
    # SmolVLA has its distribution of t in its code, not in its config.
    time = partial(_beta_quantile, alpha=1.5, beta=1.0, scale=0.999, offset=0.001)
    return _flow(policy, _encode_smolvla, policy.config.num_steps, time)


def pi0_head(policy: Any) -> FlowPolicy:
    return _pi_flow(policy, _encode_pi0)


def pi05_head(policy: Any) -> FlowPolicy:
    return _pi_flow(policy, _encode_pi05)


def _pi_flow(policy: Any, encode: Callable[[Any, Batch], Batch]) -> FlowPolicy:
    config = policy.config
    time = partial(
        _beta_quantile,
        alpha=config.time_sampling_beta_alpha,
        beta=config.time_sampling_beta_beta,
        scale=config.time_sampling_scale,
        offset=config.time_sampling_offset,
    )
    return _flow(policy, encode, config.num_inference_steps, time)


def _flow(
    policy: Any, encode: Callable[[Any, Batch], Batch], steps: int, time_quantile: Callable[[Tensor], Tensor]
) -> FlowPolicy:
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
    """Arguments of ``denoise_step``, with the cache as plain tensors, so that samples can be folded into its rows."""
    _, cache = backbone.forward(
        attention_mask=attention, position_ids=present.cumsum(dim=1) - 1, inputs_embeds=[tokens, None], use_cache=True
    )
    return {"prefix_pad_masks": present, "past_key_values": [(layer.keys, layer.values) for layer in cache.layers]}


def _velocity(policy: Any, prefix: Batch, x: Tensor, t: Tensor) -> Tensor:
    from transformers import DynamicCache

    cache = DynamicCache(prefix["past_key_values"])
    return policy.model.denoise_step(**prefix | {"past_key_values": cache}, x_t=x, timestep=t)
