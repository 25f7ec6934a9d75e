import os
from contextlib import closing

import numpy as np
import pytest
from gymnasium.wrappers import AddRenderObservation

from lightning_vla_eval import check_suite
from lightning_vla_eval.suites import GymCondition, GymSuite
from lightning_vla_eval.suites.gym import camera_moved, lighting, recoloured
from tests.gym_envs.sled import begin, play, pull, sled

LOOKS = [camera_moved(), lighting(), recoloured()]


@pytest.fixture(autouse=True)
def _no_backend_named(monkeypatch):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("camera", ["front", None])
def test_each_look_changes_the_pixels_of_a_fixed_or_a_free_camera_and_nothing_else(camera):
    report = check_suite(GymSuite(lambda: sled(draws="gymnasium", camera=camera), LOOKS, render="front"), 2, 5)
    assert report.changes == {condition.name: ["images"] for condition in LOOKS}
    assert report, report
    assert "MUJOCO_GL" not in os.environ


def test_half_the_light_gives_half_the_brightness():
    suite = GymSuite(lambda: sled(draws="gymnasium"), [lighting(0.25), lighting(0.5, name="half")], render="front")
    brightness = []
    for condition in (1, 2):
        with closing(begin(suite, condition)) as env:
            brightness.append(env.frame().mean())
    assert brightness[0] / brightness[1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("draws", ["gymnasium", "mujoco"])
@pytest.mark.parametrize("in_observation", [False, True])
def test_envs_that_come_and_go_in_one_worker_draw_what_each_draws_alone(draws, in_observation):
    def make_env(**options):
        env = sled(draws=draws, **options)
        return AddRenderObservation(env) if in_observation else env

    def frames(envs_per_worker):
        # Another texture, so that a frame drawn in the wrong GL context shows.
        red = GymCondition("red", "object", kwargs={"tiles": ".6 0 0"})
        suite = GymSuite(make_env, [red], render=None if in_observation else "image", envs_per_worker=envs_per_worker)
        seen = []
        policy = pull(seen=seen)
        policy.repeats = False  # the check for state would show it some frames twice
        assert {episode.outcome for episode in play(suite, policy, workers=1)} == {"success"}
        return sorted(image.numpy().tobytes() for batch in seen for image in batch["observation.images.image"])

    alone = frames(1)
    assert len(set(alone)) > 12 and all(np.frombuffer(frame, np.float32).std() > 0.1 for frame in alone)
    assert frames(4) == alone
