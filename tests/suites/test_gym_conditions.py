from types import SimpleNamespace

import gymnasium
import mujoco
import numpy as np
import pytest

from lightning_vla_eval.sim.worker import SimulatorError
from lightning_vla_eval.suites import GymCondition, GymSuite
from lightning_vla_eval.suites.gym import (
    action_delay,
    actuator_speed,
    camera_moved,
    friction,
    lighting,
    mass,
    recoloured,
    reworded,
)
from lightning_vla_eval.suites.gym.instance import mujoco_data
from lightning_vla_eval.suites.mujoco_changes import move_camera, scale_mass
from tests.gym_envs.sled import XML, Sled, begin, play, sled


@pytest.fixture(autouse=True)
def _without_gl(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")


def under(condition, actions=()):
    """The bare env, after these actions."""
    env = begin(GymSuite(lambda: sled(draws="sketch", goal=9), [condition], render="front"), condition=1)
    for action in actions:
        env.step(np.array([action], dtype=float))
    return env.instance.env.unwrapped


@pytest.mark.parametrize("seed", range(3))
def test_mass_and_friction_change_the_acceleration_as_newton_says(seed):
    heavier, rougher = np.random.default_rng(seed).uniform(0.5, 1.2, 2)
    rates = [under(condition, [1] * 10).data.qvel[0] / 0.5 for condition in (mass(heavier), friction(rougher))]
    # Loosely, as MuJoCo's soft contacts make a sliding box hop.
    assert rates == pytest.approx([5 / heavier - 0.3 * 9.81, 5 - rougher * 0.3 * 9.81], rel=0.15)


def test_a_scaled_mass_gives_the_model_that_its_file_would_give():
    written = mujoco.MjModel.from_xml_string(XML.format(tiles="0 0 0").replace('mass="1"', 'mass="3"'))
    scaled = under(mass(3, bodies="sled")).model
    for name in ("body_mass", "body_inertia", "body_subtreemass", "body_invweight0", "dof_invweight0"):
        np.testing.assert_allclose(getattr(scaled, name), getattr(written, name), err_msg=name)
    assert (scaled.stat.extent, *scaled.stat.center) == (written.stat.extent, *written.stat.center)


def test_a_scaled_mass_leaves_a_weld_as_the_env_set_it():
    xml = """<mujoco><worldbody><body name="hand" pos="1 0 0"><freejoint/><geom size="1"/></body></worldbody>
    <equality><weld body1="hand"/></equality></mujoco>"""
    model = mujoco.MjModel.from_xml_string(xml)
    model.eq_data[0, :11] = by_hand = [0, 0, 0, 0, 0, 0, -1, 0, 0, 0, 5]  # as Meta-World does
    scale_mass(model, [1], 2.0)
    assert model.eq_data[0, :11].tolist() == by_hand


def test_an_overhead_camera_that_aims_at_the_table_shifts_without_spinning():
    xml = """<mujoco><worldbody><body name="table"/>
    <body euler="10 20 30"><camera name="top" mode="targetbody" target="table" pos="0 0 1"/></body>
    </worldbody></mujoco>"""
    model = mujoco.MjModel.from_xml_string(xml)
    before, after = mujoco.MjData(model), mujoco.MjData(model)
    mujoco.mj_forward(model, before)
    move_camera(model, "top", (0.05, 0.05, 0), 0)
    mujoco.mj_forward(model, after)
    np.testing.assert_allclose(after.cam_xmat, before.cam_xmat, atol=1e-9)
    assert np.linalg.norm(after.cam_xpos - before.cam_xpos) == pytest.approx(0.05 * 2**0.5)


@pytest.mark.parametrize(("camera", "moved"), [(None, "front"), ("front", "front"), ("chase", "chase")])
def test_the_camera_that_is_meant_moves_and_turns_and_no_other(camera, moved):
    before, after = under(lighting(1)).data, under(camera_moved((0.1, 0.2, 0.3), 90, camera=camera)).data
    for name in ("front", "chase"):
        shift, right = ((0.1, 0.2, 0.3), (0, 1, 0)) if name == moved else ((0, 0, 0), (1, 0, 0))
        np.testing.assert_allclose(after.camera(name).xpos - before.camera(name).xpos, shift, atol=1e-9)
        np.testing.assert_allclose(after.camera(name).xmat[::3], right, atol=1e-9)


def test_lights_and_the_colour_of_loose_objects_are_multiplied():
    plain = Sled().model
    np.testing.assert_allclose(under(lighting((1, 0.5, 0))).model.light_diffuse, plain.light_diffuse * (1, 0.5, 0))
    floor, box = under(recoloured((0, 1, 0.5))).model.geom_rgba
    np.testing.assert_allclose([floor, box], [plain.geom_rgba[0], (0, 0.8, 0.1, 1)], atol=1e-6)


@pytest.mark.parametrize(
    ("condition", "executed"),
    [
        (action_delay(2), [1, 1, 1, 0, -1]),
        (actuator_speed(0.5, actions="relative"), [0.5, 0, -0.5, -0.5, 0.5]),
        (actuator_speed(0.5, actions="absolute"), [1, 0.5, -0.25, -0.625, 0.1875]),
        (actuator_speed(0.5, actions="relative", dimensions=[]), [1, 0, -1, -1, 1]),
    ],
)
def test_actions_arrive_late_or_slowed_and_none_reaches_the_next_episode(condition, executed):
    env = condition.wrapper(Sled())
    for _ in range(2):
        env.reset(seed=0)
        for action in (1, 0, -1, -1, 1):
            env.step(np.float32([action]))
    assert env.unwrapped.actions == executed * 2


def test_conditions_reach_the_env_and_the_policy_on_matched_scenes():
    conditions = [
        GymCondition("far_goal", "spatial", kwargs={"goal": 9}),
        GymCondition("head_start", "initial state", options={"x": 0.299}),
        reworded({"pull": "drag", "led": "no"}),
        reworded("go", name="sentence"),
        reworded(str.upper, name="shouted"),
    ]
    rows = {row.condition: row for row in play(GymSuite(sled, conditions, instruction="pull the sled"), episodes=1)}
    assert (rows["far_goal"].outcome, rows["far_goal"].axis, rows["head_start"].steps) == ("timeout", "spatial", 1)
    said = [rows[name].instruction for name in ("in_distribution", "reworded", "sentence", "shouted")]
    assert said == ["pull the sled", "drag the sled", "go", "PULL THE SLED"]
    assert [name for name, row in rows.items() if row.scene != rows["in_distribution"].scene] == ["head_start"]


def test_a_reference_of_ones_own_replaces_the_default():
    suite = GymSuite(sled, [mass(), GymCondition("in_distribution", "none", kwargs={"goal": 9})])
    assert [episode.outcome for episode in play(suite, episodes=1, conditions=[])] == ["timeout"]


class Reloading(Sled):
    def reset(self, **arguments):
        self.__init__()
        return super().reset(**arguments)


@pytest.mark.parametrize(
    ("make_env", "condition", "message"),
    [
        (Sled, mass(bodies=["slad"]), "Unknown body 'slad'. Expected one of: world, sled"),
        (Sled, camera_moved(camera="side"), "Unknown camera 'side'. Expected one of: front, chase"),
        (Sled, lighting(), "the policy gets no image"),
        (Sled, reworded({"a": "b"}), "no instruction to reword"),
        (Sled, actuator_speed(actions="relative", dimensions=[1]), r"from 0 to 0, got \[1\]"),
        (Reloading, friction(), "loads a new MuJoCo model at each reset"),
        (lambda: gymnasium.make("Pendulum-v1"), friction(), "holds no MjData"),
    ],
)
def test_a_condition_that_would_change_nothing_is_refused_at_start_up(make_env, condition, message):
    with pytest.raises(SimulatorError, match=f"'{condition.name}' cannot run.*{message}"):
        play(GymSuite(make_env, [condition], max_steps=5, success=lambda _: False))


@pytest.mark.parametrize(
    "make",
    [
        lambda: mass(0),
        lambda: mass(bodies=[]),
        lambda: friction(float("nan")),
        lambda: lighting((1, 1)),
        lambda: camera_moved(0.1),
        lambda: actuator_speed(2, actions="relative"),
        lambda: action_delay(0),
        lambda: reworded({}),
    ],
)
def test_values_that_make_no_sense_are_refused(make):
    with pytest.raises((TypeError, ValueError), match=r"must .*, got"):
        make()


def test_the_simulation_is_found_behind_other_objects_and_before_a_second_one():
    real, scratch = Sled().data, Sled().data
    outer = gymnasium.Env()
    outer.inner = SimpleNamespace(owner=outer, physics=SimpleNamespace(kinematics=scratch, data=real))
    assert mujoco_data(outer) is real
