import math
from itertools import combinations

import numpy as np
import pytest
import torch

from lightning_vla_eval import Rollouts, SamplerPolicy, Scene, run_rollouts
from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.sim import SPLITS
from lightning_vla_eval.suites import Tabletop
from lightning_vla_eval.suites.tabletop.camera import Camera
from lightning_vla_eval.suites.tabletop.demonstrator import demonstrate
from lightning_vla_eval.suites.tabletop.task import VOCABULARY, ZONE_CENTRES, draw_layout

CONDITIONS = {condition.name: condition for condition in Tabletop().conditions}
REFERENCE = CONDITIONS["in_distribution"]


def scene(episode, split="test"):
    return Scene(0, split, "push", episode)


def layouts(name, count=200):
    return [draw_layout(scene(episode), CONDITIONS[name]) for episode in range(count)]


def reach(point):
    return max(abs(point.real), abs(point.imag))


def demonstrated_path(env, habit):
    path, outcome = [], None
    while outcome is None and len(path) < 120:
        path.append(env.true_state())
        outcome = env.step(np.array(demonstrate(path[-1].tolist(), habit)))
    return np.array(path), outcome


def test_the_demonstrator_solves_every_condition_through_the_runner():
    def sample(observation):
        states = observation["observation.environment_state"].tolist()
        return torch.tensor(
            [
                demonstrate(state, habit=math.sin(1e4 * state[4] + len(task)))
                for state, task in zip(states, observation["task"], strict=True)
            ]
        )[:, None]

    rollouts = Rollouts(Tabletop(true_state=True), episodes=25, workers=0)
    rows = factored_rows(run_rollouts(SamplerPolicy(sample), rollouts))
    assert len(rows) == 11
    assert rows[0].rate >= 0.98 and min(row.rate for row in rows) >= 0.90


def test_the_demonstrator_passes_on_either_side_by_habit():
    def is_ahead(layout):
        puck = layout.pucks[layout.target]
        return abs(np.angle((layout.pusher - puck) / (ZONE_CENTRES[layout.zone] - puck))) < 0.3

    env, sides = Tabletop().make_env(), []
    episode = next(index for index, layout in enumerate(layouts("in_distribution")) if is_ahead(layout))
    for habit in (-1, 1):
        env.reset(scene(episode), REFERENCE)
        path, outcome = demonstrated_path(env, habit)
        pusher, puck, zone = path[:, :6].copy().view(np.complex64).T
        offsets = (pusher - puck[0]) / (zone[0] - puck[0])
        sides.append((outcome, np.sign(offsets[offsets.real < 0][0].imag)))
    assert sorted(sides) == [("success", -1), ("success", 1)]


@pytest.mark.parametrize("name", ["in_distribution", "composition", "near_the_rim", "crowded"])
def test_start_states_keep_their_distances(name):
    for layout in layouts(name):
        gaps, reaches = [abs(a - b) for a, b in combinations(layout.pucks, 2)], list(map(reach, layout.pucks))
        assert (0.065 <= min(gaps) < 0.1 and max(gaps) <= 0.16) if name == "crowded" else min(gaps) >= 0.1
        assert (min(reaches) >= 0.2 and max(reaches) <= 0.26) if name == "near_the_rim" else max(reaches) <= 0.2
        assert min(abs(puck - zone) for puck in layout.pucks for zone in ZONE_CENTRES) >= 0.07
        assert min(abs(puck - layout.pusher) for puck in layout.pucks) >= 0.08 and reach(layout.pusher) <= 0.25
        assert abs(layout.pucks[layout.target] - ZONE_CENTRES[layout.zone]) >= 0.12


def test_composition_pairs_are_unseen_but_each_of_their_words_is_seen():
    seen, unseen = (
        {(layout.target, layout.zone) for layout in layouts(name)} for name in ("in_distribution", "composition")
    )
    assert not seen & unseen and len(seen) == 9
    assert {zone for _, zone in seen} == {0, 1, 2, 3}


def test_paraphrases_hold_known_words_and_synonyms_unknown_ones():
    env = Tabletop().make_env()
    for episode in range(20):
        for name, unknown in (("in_distribution", 0), ("paraphrase", 0), ("synonym", 2)):
            words = env.reset(scene(episode), CONDITIONS[name]).instruction.split()
            assert sum(word not in VOCABULARY for word in words) == unknown


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("paraphrase", {"words"}),
        ("synonym", {"words"}),
        ("composition", {"words", "zone"}),
        ("larger_pucks", {"image", "contact"}),
        ("recoloured", {"image"}),
        ("near_the_rim", {"image", "scene"}),
        ("crowded", {"image", "scene"}),
        ("camera_shifted", {"image"}),
        ("larger_pusher", {"image", "contact"}),
        ("slower_pusher", {"motion"}),
    ],
)
def test_a_condition_changes_something_on_its_axis_and_nothing_off_it(name, changes):
    env = Tabletop().make_env()

    def look(episode, condition):
        start, (image, pusher), truth = env.reset(scene(episode), condition), env.observe().values(), env.true_state()
        env.step(np.array([0.5, 0.0]))
        return {
            "words": start.instruction,
            "scene": start.scene,
            "image": image.tobytes(),
            "pusher": pusher.tobytes(),
            "zone": truth[4:6].tobytes(),
            "contact": truth[6],
            "motion": round(float(env.true_state()[0]), 5),
        }

    for episode in range(10):
        before, after = look(episode, REFERENCE), look(episode, CONDITIONS[name])
        assert {key for key in before if before[key] != after[key]} == changes


def test_splits_share_no_layout():
    splits = (*SPLITS, "demonstrations")
    assert (
        len({draw_layout(scene(episode, split), REFERENCE).pucks for split in splits for episode in range(50)}) == 200
    )


def test_the_start_state_is_the_drawn_one_whatever_ran_before():
    used, fresh = Tabletop().make_env(), Tabletop().make_env()
    for episode, name in enumerate(("larger_pucks", "crowded", "in_distribution")):
        used.reset(scene(episode), CONDITIONS[name])
        demonstrated_path(used, 1)
    assert used.reset(scene(3), REFERENCE) == fresh.reset(scene(3), REFERENCE)
    layout = draw_layout(scene(3), REFERENCE)
    np.testing.assert_allclose(used.true_state()[7:].view(np.complex64), layout.pucks, atol=1e-7)
    assert np.array_equal(demonstrated_path(used, 1)[0], demonstrated_path(fresh, 1)[0])


@pytest.mark.parametrize(("name", "speed"), [("in_distribution", 0.20), ("slower_pusher", 0.15)])
def test_a_full_command_moves_the_pusher_at_its_speed_and_more_is_clipped(name, speed):
    env = Tabletop().make_env()
    env.reset(scene(0), CONDITIONS[name])
    env.data.qpos[:2] = -0.3, 0.33
    env.step(np.array([50.0, 0.0]))
    before = env.data.qpos[0]
    env.step(np.array([50.0, 0.0]))
    assert env.data.qpos[0] - before == pytest.approx(0.1 * speed, rel=0.01)


@pytest.mark.parametrize("name", ["in_distribution", "larger_pucks", "camera_shifted", "larger_pusher"])
def test_a_frame_equals_one_with_every_ray_cast(name):
    env, rng = Tabletop().make_env(), np.random.default_rng(0)
    env.reset(scene(0), CONDITIONS[name])
    camera = Camera(env.model, CONDITIONS[name], 64)
    for _ in range(100):
        for address in (0, 2, 9, 16):
            env.data.qpos[address : address + 2] = rng.uniform(-0.4, 0.4, 2)
        env.data.qpos[5:9] = rng.standard_normal(4)  # a tipped puck
        assert np.array_equal(env.observe()["observation.images.top"], camera.render_every_ray(env.data))


def test_up_is_plus_y_and_right_is_plus_x():
    env = Tabletop().make_env()
    env.reset(scene(0), REFERENCE)
    env.data.qpos[:2] = 0.3, 0.25
    rows, columns = np.nonzero(env.observe()["observation.images.top"].max(axis=2) < 30)
    assert (columns.mean(), rows.mean()) == pytest.approx((31.5 + 0.3 / 0.01125, 31.5 - 0.25 / 0.01125), abs=1)


def test_unstable_physics_is_a_failure_even_where_the_default_pose_is_the_goal():
    env = Tabletop().make_env()
    env.reset(scene(0), REFERENCE)
    env._goal = 0j
    env.data.qvel[2:] = 1e30
    assert env.step(np.zeros(2)) == "failure" and env.progress() == 0
