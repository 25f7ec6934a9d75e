import numpy as np
import pytest
import torch
from torch.nn import functional

from lightning_vla_eval.evaluation.checks.conventions import misalignments
from lightning_vla_eval.sim import Scene
from lightning_vla_eval.suites import Tabletop


def views(rows, seed):
    """One fixed backdrop, behind a block that is somewhere else in each row."""
    backdrop = functional.interpolate(torch.rand(1, 3, 12, 12, generator=torch.Generator().manual_seed(0)), size=48)
    images = backdrop.repeat(rows, 1, 1, 1)
    for image, (top, left) in zip(images, np.random.default_rng(seed).integers(0, 28, (rows, 2)), strict=True):
        image[:, top : top + 20, left : left + 20] = 1.0
    return images


def arm_states(rng, rows, at_start=False):
    """Position, axis-angle and two fingers. A start lies at the edge of what a demonstration visits."""
    start = np.array([-0.2, 0.0, 1.17, 3.14, 0.0, -0.1, 0.04, -0.04])
    if at_start:
        return torch.tensor(start + rng.normal(0, 0.005, (rows, 8)) * [1, 1, 1, 1, 1, 1, 0.01, 0.01])
    moved = (
        start + [0.15, 0, -0.13, 0, 0, 0, 0, 0] + rng.normal(0, 1, (rows, 8)) * [0.1, 0.15, 0.08, 0.1, 0.3, 0.2, 0, 0]
    )
    moved[:, 6:] *= rng.choice([0.1, 1.0], (rows, 1)) + rng.normal(0, 0.02, (rows, 1))
    return torch.tensor(moved)


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (lambda images: images.flip(-2, -1), "turned by 180 degrees"),
        (lambda images: images.flip(-2), "flipped top to bottom"),
        (lambda images: images.flip(-1), "flipped left to right"),
        (lambda images: images.rot90(1, (-2, -1)), "turned 90 degrees clockwise"),
        (lambda images: images.mT, "transposed"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: (255 * x).byte().movedim(1, -1), lambda x: (2 * x - 1)[:, None].repeat(1, 2, 1, 1, 1)],
    ids=["unit", "bytes with channels last", "signed with history"],
)
def test_a_turned_image_is_named_with_the_turn_that_mends_it(change, remedy, form):
    held_out = {"turned": form(views(4, seed=0)), "upright": form(views(4, seed=0))}
    rollout = {"turned": form(change(views(2, seed=1))), "upright": form(views(2, seed=1))}
    (sentence,) = misalignments(held_out, rollout)
    assert sentence.startswith("'turned'")
    assert sentence.endswith(f"once it is {remedy}.")


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_the_symmetric_tabletop_raises_no_false_alarm(rows):
    suite = Tabletop()
    env = suite.make_env()

    def batch(split, trial):
        seen = []
        for episode in range(rows):
            env.reset(Scene(trial, split, "push", episode), suite.conditions[0])
            seen.append(env.observe())
        return {key: torch.from_numpy(np.stack([row[key] for row in seen])) for key in seen[0]}

    assert [
        found for trial in range(100) for found in misalignments(batch("test", trial), batch("validation", trial))
    ] == []


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state[:, [6, 7, 0, 1, 2, 3, 4, 5]],
        lambda state: state[:, [2, 1, 0, 3, 4, 5, 6, 7]],
        lambda state: state * torch.tensor([1, 1, 1, -1, -1, -1, 1, 1]),
        lambda state: torch.cat([state[:, :3], torch.tensor([[1.0, 0, 0, 0]] * len(state)), state[:, 6:7]], dim=1),
    ],
    ids=["fingers first", "x and z swapped", "the rotation's other sign", "a quaternion"],
)
def test_a_state_in_another_layout_is_named(change):
    rng = np.random.default_rng(0)
    (sentence,) = misalignments({"state": arm_states(rng, 8)}, {"state": change(arm_states(rng, 2, at_start=True))})
    assert "'state' seems to have another layout" in sentence


@pytest.mark.parametrize("standardised", [False, True])
def test_start_states_are_seldom_taken_for_another_layout(standardised):
    rng = np.random.default_rng(0)
    deviation, mean = torch.std_mean(arm_states(rng, 1000), dim=0) if standardised else (1, 0)
    alarms = 0
    for _ in range(300):
        held_out, rollout = arm_states(rng, 4), arm_states(rng, 2, at_start=True)
        alarms += len(misalignments({"state": (held_out - mean) / deviation}, {"state": (rollout - mean) / deviation}))
    assert alarms <= 3


def test_tokens_blank_images_and_other_shapes_are_passed_over():
    tokens = torch.tensor([[1.0, 500.0, 9.0]] * 4)
    held_out = {"tokens": tokens, "blank": torch.zeros(4, 3, 8, 8), "index": torch.arange(4), "size": views(4, 0)}
    rollout = held_out | {"tokens": tokens.roll(1, dims=1), "size": views(4, 0)[..., :8]}
    assert misalignments(held_out, rollout) == []
