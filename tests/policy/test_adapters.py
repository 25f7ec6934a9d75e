import math
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch

from lightning_vla_eval import Evaluator, FlowPolicy, Policy, SamplerPolicy
from lightning_vla_eval.policy.protocol import networks_of
from tests.metrics.reference import two_mode_velocity
from tests.toys import CHUNK, held_out, noisy_policy, seeded, slider


def both_conventions(**options):
    forward = two_mode_velocity(1.0)
    return (
        FlowPolicy(forward, noise_shape=(1, 1), convention="noise_at_zero", **options),
        FlowPolicy(lambda c, x, t: -forward(c, x, 1 - t), noise_shape=(1, 1), convention="noise_at_one", **options),
    )


def test_both_conventions_sample_the_field_s_distribution():
    torch.manual_seed(0)
    noise = torch.randn(500, 8, 1, 1)
    at_zero, at_one = (policy.sample_chunks(torch.zeros(500), 8, noise) for policy in both_conventions(steps=200))
    torch.testing.assert_close(at_zero, at_one, atol=1e-3, rtol=0)
    assert at_zero.abs().mean().item() == pytest.approx(1.0, abs=0.01)
    assert at_zero.abs().std().item() == pytest.approx(0.15, abs=0.01)


def test_the_conventions_flip_time_and_sign_in_the_velocity_loss():
    torch.manual_seed(0)
    actions, noise, t = torch.randn(9, 1, 1), torch.randn(9, 1, 1), torch.rand(9)
    at_zero, at_one = both_conventions()
    predicted, target, _ = at_zero.velocities(None, actions, noise, t)
    torch.testing.assert_close(target, actions - noise)
    torch.testing.assert_close(
        at_one.velocities(None, actions, noise, 1 - t)[:2], (-predicted, -target), atol=1e-4, rtol=1e-4
    )


def test_time_follows_the_training_distribution():
    policy = FlowPolicy(
        lambda c, x, t: t[:, None], noise_shape=(1,), convention="noise_at_one", time_quantile=torch.sqrt
    )
    assert policy.velocities(None, torch.zeros(1, 1), torch.zeros(1, 1), torch.tensor([0.25]))[0] == 0.5


def test_relative_padded_actions_map_row_by_row_even_when_the_chunk_is_as_long_as_the_batch():
    policy = FlowPolicy(
        lambda context, x, t: (1 - x) / (1 - t[:, None, None]),  # every sample ends at 1
        noise_shape=(3, 5),
        convention="noise_at_zero",
        to_model=lambda actions, state: torch.nn.functional.pad(actions - state[:, None], (0, 3)),
        from_model=lambda x, state: x[..., :2] + state[:, None],
    )
    state = torch.arange(6.0).reshape(3, 2)
    chunks = policy.sample_chunks(state, 3)
    torch.testing.assert_close(chunks, (state + 1)[:, None, None].expand(3, 3, 3, 2))
    predicted, target, _ = policy.velocities(state, chunks[:, 0], torch.randn(3, 3, 5), torch.rand(3) / 2)
    assert target.shape == (3, 3, 2)
    torch.testing.assert_close(predicted, target)


def test_masked_actions_never_reach_the_network():
    policy = FlowPolicy(lambda c, x, t: x.flip(1), noise_shape=(3, 1), convention="noise_at_zero")
    mask = torch.tensor([[[True], [True], [False]]])
    padded, spoilt = (torch.tensor([[[1.0], [2.0], [last]]]) for last in (2.0, math.nan))
    rest = torch.ones(1, 3, 1), torch.tensor([0.5])
    assert torch.equal(policy.velocities(None, spoilt, *rest, mask)[0], policy.velocities(None, padded, *rest)[0])


@dataclass(frozen=True)
class Features:
    values: torch.Tensor
    words: list


class Cache:
    def __init__(self, values):
        self.values = values


Pair = namedtuple("Pair", "values scale")
CONTEXTS = {
    "dict": (lambda x: {"values": x, "mask": None}, lambda c: c["values"], 1),
    "named tuple": (lambda x: Pair(x, torch.tensor(1.0)), lambda c: c.values * c.scale, 1),
    "dataclass": (lambda x: Features(x, list("abc")), lambda c: c.values + 0 * torch.ones(len(c.words), 1), 1),
    "opaque": (Cache, lambda c: c.values, 4),
    "with a shared table": (lambda x: (x, torch.zeros(7)), lambda c: c[0] + c[1].sum(), 4),
    "with a list of lengths": (lambda x: (x, [0, 0, 0]), lambda c: c[0] + torch.tensor(c[1])[:, None], 4),
}


@pytest.mark.parametrize("kind", CONTEXTS)
def test_samples_are_folded_into_the_batch_only_where_the_context_is_plain(kind):
    encode, read, expected_calls = CONTEXTS[kind]
    calls = []
    policy = SamplerPolicy(
        lambda c, noise: calls.append(1) or read(c)[:, None] + noise, encode=encode, noise_shape=(5, 2)
    )
    observation, noise = torch.randn(3, 2), torch.randn(3, 4, 5, 2)
    assert torch.equal(policy.sample_chunks(policy.encode(observation), 4, noise), observation[:, None, None] + noise)
    assert len(calls) == expected_calls


def test_the_networks_are_found_behind_methods_lambdas_and_partials():
    module = seeded()
    for sample in (module, module.encode, lambda x: module.encode(x), partial(type(module).encode, module)):
        policy = SamplerPolicy(sample)
        assert isinstance(policy, Policy) and networks_of(policy) == [module]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_noise_and_time_take_the_type_of_the_weights(dtype):
    policy = seeded().to(dtype).eval().configure_eval_policy()
    assert policy.sample_chunks(policy.encode({"observation.state": torch.ones(2, 3, dtype=dtype)}), 3).isfinite().all()


def flow(velocity=lambda c, x, t: x, **options):
    return FlowPolicy(velocity, **{"noise_shape": (4, 2), "convention": "noise_at_zero"} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FlowPolicy(print, noise_shape=(4, 2)), "convention"),
        (lambda: flow(convention="pi0"), "Expected one of: noise_at_zero, noise_at_one"),
        (lambda: flow(steps=0), "steps must be a whole number of at least 1, got 0"),
        (lambda: flow(noise_shape=4), "noise_shape must be a tuple"),
        (lambda: flow(to_model=print), "to_model and from_model together"),
        (lambda: flow(lambda c, x, t: x[..., :1]).sample_chunks(torch.ones(3), 1), r"\(3, 4, 2\), got \(3, 4, 1\)"),
        (lambda: flow().sample_chunks(torch.ones(3), 2, torch.ones(3, 4, 2)), r"\(B, 2, 4, 2\), got \(3, 4, 2\)"),
        (lambda: SamplerPolicy(lambda c: {"action": c}).sample_chunks(torch.ones(3), 2), "tensor.*got dict"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_dimensions_that_to_model_adds_are_scored_unless_they_are_padding():
    policy = flow(to_model=lambda angle, _: torch.cat([angle.cos(), angle.sin()], dim=2), from_model=print)
    mask = torch.ones(3, 4, 1, dtype=torch.bool)
    predicted, _, counted = policy.velocities(None, torch.ones(3, 4, 1), torch.ones(3, 4, 2), torch.zeros(3), mask)
    assert (predicted.shape, counted.shape) == ((3, 4, 2), (3, 4))


class InNumpy:
    history, noise_shape = 1, CHUNK

    def encode(self, observation):
        return observation

    def sample_chunks(self, context, num_samples, noise=None):
        return (0.4 + 0.6 * noise).numpy().astype(np.float64)


def test_numpy_chunks_are_evaluated_as_tensors_are():
    buffer = np.zeros((64, *CHUNK), np.float32)

    def into_reversed_buffer(observation, noise):
        view = buffer[: len(noise)][::-1]
        view[:] = 0.4 + 0.6 * noise.numpy()
        return view

    samplers = [SamplerPolicy(into_reversed_buffer, noise_shape=CHUNK, fold=fold) for fold in (True, False)]
    with Evaluator(dataloader=held_out(), rollouts=slider(episodes=2)) as evaluator:
        expected, *results = map(evaluator.evaluate, [noisy_policy(), InNumpy(), *samplers])
    for result in results:
        assert result.metrics["val/energy_score"] == pytest.approx(expected.metrics["val/energy_score"], rel=1e-5)
        assert [each.steps for each in result.episodes] == [each.steps for each in expected.episodes]
