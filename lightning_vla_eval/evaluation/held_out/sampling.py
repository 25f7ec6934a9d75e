"""Samples a policy on a held-out subset, with the same noise for each example at every pass."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval._rng import derive_seed
from lightning_vla_eval.evaluation.held_out.actions import ActionCollector
from lightning_vla_eval.evaluation.held_out.examples import Labels, as_list
from lightning_vla_eval.evaluation.held_out.subset import Batch, HeldOutSet, Read
from lightning_vla_eval.evaluation.inference import InferenceContext, isolate_rng, seed_rng
from lightning_vla_eval.metrics.functional.residuals import full_mask
from lightning_vla_eval.policy.batches import row_count, take_rows
from lightning_vla_eval.policy.protocol import check_chunks

#: Drawing noise shows in the time of small models only, and their noise fits in these 16 MB.
_MOST_CACHED_NOISE = 2**22


class Sampler:
    """Draws ``num_samples`` chunks for each example. Its noise follows from ``seed`` and the example's key alone."""

    def __init__(self, seed: int, num_samples: int) -> None:
        self._seed, self._draws, self._room = seed, num_samples, _MOST_CACHED_NOISE
        self._cached: dict[object, tuple[np.ndarray, ...]] = {}

    def run(
        self,
        policy: Any,
        data: HeldOutSet,
        read: Read,
        context: InferenceContext,
        add: Callable[..., None],
        collector: ActionCollector | None,
        is_trial: bool,
    ) -> None:
        """Give ``add`` and any collector this rank's batches, or for a trial one. Every rank must call it."""

        def sample(inputs: tuple[Any, ...], keys: Sequence[int]) -> list[Tensor | None]:
            noise = [context.upload(each) for each in self._noise(keys, getattr(policy, "noise_shape", None))]
            # A stream may shuffle by the global RNG between its batches.
            with isolate_rng() if data.is_stream else nullcontext():
                seed_rng(derive_seed(self._seed, "sample", keys[0]), context.device)  # for a sampler's own noise
                return context.call(lambda: _run_policy(policy, inputs, noise, context))

        with (
            data.batches(read) as batches,
            context.progress("Held-out data", data.size) as advance,
            context.in_lockstep(sample, data.distributed) as sample_in_lockstep,
        ):
            for batch in islice(batches, 1 if is_trial else None):
                if collector:
                    collector.add(batch.example.actions, batch.example.mask, batch.rows)
                add(*_sample_chosen(batch, sample_in_lockstep, context.device))
                advance(len(batch.keys))

    def _noise(self, keys: Sequence[int], shape: Sequence[int] | None) -> list[Tensor]:
        """The samples' noise ``(B, S, *shape)``; then the velocity loss's ``(B, *shape)``, and its quantile."""
        size = (self._draws + 1, *((0,) if shape is None else shape))
        if (parts := self._cached.get(identity := (tuple(keys), size))) is None:
            generators = [np.random.default_rng([self._seed, key]) for key in keys]
            quantiles = np.array([generator.random(dtype=np.float32) for generator in generators], dtype=np.float32)
            noise = np.stack([generator.standard_normal(size, np.float32) for generator in generators])
            parts, self._room = (noise[:, 1:], noise[:, 0], quantiles), self._room - noise.size - quantiles.size
            if self._room >= 0:
                self._cached[identity] = parts
        return [torch.from_numpy(part.copy()) for part in parts]  # a model may work in place


def _sample_chosen(batch: Batch, sample: Callable[..., Any], device: torch.device) -> tuple[Any, ...]:
    """What ``_run_policy`` gives for a batch's chosen rows, and their labels."""
    example, keys, rows = batch
    target, columns = example.actions.to(device, copy=True), [example.episode, example.task, example.frame]
    inputs = example.observation, target, None if example.mask is None else full_mask(example.mask, target)
    if rows is None and len(keys) != len(target):
        raise InputError(f"Expected actions for a held-out batch's {len(keys)} examples, got {tuple(target.shape)}.")
    if rows is None:
        # Copied, as a worker's tensor holds a file handle.
        labels = Labels(keys, *(each.clone() if isinstance(each, Tensor) else each for each in columns))
        return sample(inputs, keys), labels
    labels = Labels(keys, *(None if each is None else [*map(as_list(each).__getitem__, rows)] for each in columns))
    if row_count(example.observation) == len(target):
        return sample(take_rows(inputs, rows), keys), labels
    # An opaque observation cannot be cut, so the other rows run too, and are dropped afterwards.
    by_row = dict(zip(rows, keys, strict=True))
    return take_rows(sample(inputs, [by_row.get(row, 0) for row in range(len(target))]), rows), labels


def _run_policy(policy: Any, inputs: tuple[Any, ...], noise: list[Tensor], context: InferenceContext) -> list[Any]:
    """From one encoding: the samples, their target and its mask, and then any arguments of the velocity loss."""
    (observation, target, mask), draws = inputs, noise[0].shape[1]
    sample_noise, velocity_noise = (None, None) if getattr(policy, "noise_shape", None) is None else noise[:2]
    encoded = policy.encode(context.move(observation) if context.sharded else observation)
    # Results are copied, as a compiled model may write its next one over them.
    samples = check_chunks(policy.sample_chunks(encoded, draws, sample_noise), len(target), draws)
    samples = samples.to(target.device, copy=True)
    chunks = [samples, target, mask]
    if hasattr(policy, "target_steps"):
        steps = policy.target_steps(target.shape, samples.shape[2])
        chunks = [samples, target[:, steps], None if mask is None else mask[:, steps]]
    if samples.shape[2:] != chunks[1].shape[1:]:
        raise InputError(
            f"Expected chunks of the demonstrated shape {tuple(target.shape[1:])}, but the policy gave "
            f"{tuple(samples.shape[2:])}. Give the policy and the data the same chunk length and action size."
        )
    if not hasattr(policy, "velocities"):
        return chunks
    predicted, *truth = policy.velocities(encoded, target.to(context.dtype, copy=True), velocity_noise, noise[2], mask)
    return [*chunks, predicted.clone(), *truth]
