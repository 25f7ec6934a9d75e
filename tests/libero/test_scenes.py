import pickle
import re
import zipfile

import numpy as np
import pytest
import torch

from benchmarks.libero_stock import wandering_actions
from lightning_vla_eval import Rollouts
from lightning_vla_eval.evaluation.checks.conventions import misalignments
from lightning_vla_eval.suites.libero import Libero
from lightning_vla_eval.suites.libero import suite as suite_module
from lightning_vla_eval.suites.libero.tasks import read_array
from tests.libero.scenes import BY_NAME, SCENE, STATE, WRIST, differing, start

TASK = "libero_spatial_4"


def play(env, **scene):
    begun = start(env, TASK, **scene)
    for action in wandering_actions(15):
        env.step(action)
    return begun.scene, env.world.data.qpos.tolist(), env.observe()


def test_the_tasks_and_prompts_are_liberos(suite, env):
    from libero.libero.benchmark import task_maps

    theirs = [(task.name, task.language) for name in suite.settings.max_steps for task in task_maps[name].values()]
    assert [(task.title, task.instruction) for task in suite.tasks] == theirs
    assert len({task.name for task in suite.tasks if re.fullmatch(r"\w+", task.name)}) == 40
    assert {len(task.init_states()) for task in suite.tasks} == {50}


@pytest.mark.parametrize("split", ["test", "validation"])
def test_an_episode_does_not_depend_on_what_ran_before(env, split):
    env.close()
    *alone, first_seen = play(env, episode=3, split=split)
    for episode, condition in enumerate(BY_NAME):
        start(env, TASK, condition, episode, split)
        env.step(np.ones(7))
    *later, seen = play(env, episode=3, split=split)
    assert later == alone
    assert not differing(seen, first_seen)


def test_drawn_scenes_are_new_and_spread_like_the_official_ones(env):
    def starts(split, seed=0):
        return {
            start(env, TASK, episode=n, split=split, seed=seed).scene: env.world.data.qpos.copy() for n in range(12)
        }

    official, drawn = starts("test"), starts("validation")
    assert len(official | drawn | starts("selection") | starts("validation", seed=1)) == 48
    assert start(env, TASK, seed=1).scene in official
    # The arm's joints, and the place of the bowl in the drawer.
    official, drawn = (np.array(list(found.values()))[:, [*range(7), 9, 10, 11]] for found in (official, drawn))
    np.testing.assert_allclose(drawn.mean(axis=0), official.mean(axis=0), atol=0.025)
    assert drawn[:, :7].std(axis=0).mean() == pytest.approx(official[:, :7].std(axis=0).mean(), rel=0.3)


def test_playing_leaves_numpys_global_rng_state_alone(env):
    np.random.seed(1)
    env.close()
    start(env, TASK, split="validation")
    assert np.random.random() == np.random.RandomState(1).random()


def test_a_blow_up_is_a_failure(env):
    start(env, TASK)
    env.world.data.qvel[-8] = 1e12
    assert env.step(np.zeros(7)) == "failure"
    assert env.progress() == 0


def test_the_start_up_check_names_a_wrong_orientation_and_layout_of_real_observations(env):
    def batch(rows):
        return {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in (SCENE, WRIST, STATE)}

    held_out, starts = [], []
    for episode in range(2):
        start(env, TASK, episode=episode, split="validation")
        for step, action in enumerate(wandering_actions(45 + 15 * episode)):
            env.step(action)
            if step % 15 == 14:
                held_out.append(env.observe())
        start(env, TASK, episode=episode)
        starts.append(env.observe())
    held_out, rollout = batch(held_out), batch(starts)
    assert misalignments(held_out, rollout) == []
    wrong = {SCENE: rollout[SCENE].flip(2), WRIST: rollout[WRIST].flip(1, 2), STATE: rollout[STATE].roll(2, dims=1)}
    scene, wrist, state = misalignments(held_out, wrong)
    assert "flipped left to right" in scene
    assert "turned by 180 degrees" in wrist
    assert "another layout" in state


def test_the_upstream_preset_gives_raw_frames_and_its_own_limits(env):
    upstream = Libero("libero_spatial", [4], preset="upstream", cameras=["image"])
    assert (Rollouts(upstream).episode_count, upstream.protocol()["settling_steps"]) == (20, 5)
    assert "wrist_camera_blocked" not in Rollouts(upstream).condition_names
    other = upstream.make_env()
    assert start(other, TASK).max_steps == 600
    raw = other.observe()
    assert other.world.data.time == pytest.approx(5 / 20)
    other.close()
    assert start(env, TASK).max_steps == 220
    assert WRIST not in raw
    (sentence,) = misalignments(*({SCENE: torch.from_numpy(side[SCENE][None])} for side in (env.observe(), raw)))
    assert "turned by 180 degrees" in sentence


def test_a_task_stays_loaded_until_there_is_no_room():
    env = Libero("libero_10", [2, 5, 8], cameras=(), loaded_tasks=2).make_env()

    def world(number):
        start(env, f"libero_10_{number}")
        return env.world

    first, second = world(2), world(5)
    assert (world(2), world(5)) == (first, second)
    world(8)
    assert world(2) is first
    assert not hasattr(second.env.sim, "model")
    env.close()


def test_the_number_of_workers_minds_the_memory(monkeypatch):
    monkeypatch.setattr(suite_module, "cpu_count", lambda: 32)

    def workers(gigabytes, cores=32, **options):
        monkeypatch.setattr(suite_module, "free_bytes", lambda: gigabytes * 1e9)
        return Libero(**options).default_workers(cores)

    assert workers(1) == 1 < workers(24) < workers(48) < workers(1000) == 16
    assert workers(48, cores=16) == workers(24)  # two ranks
    assert workers(48, loaded_tasks=5) < workers(48)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suites": "libero_90"}, "Unknown suite 'libero_90'.*libero_spatial"),
        ({"suites": []}, "at least one suite"),
        ({"tasks": [10]}, "from 0 to 9, got .10."),
        ({"tasks": []}, "from 0 to 9"),
        ({"tasks": ["milk"]}, "from 0 to 9"),
        ({"image_size": 0}, "image_size"),
        ({"image_size": 10**5}, "at most 2048"),
        ({"preset": "octo"}, "Unknown preset 'octo'.*openpi"),
        ({"orientation": "flipped"}, "rotated, upright, raw"),
        ({"cameras": ["wrist"]}, "image, image2"),
        ({"loaded_tasks": 0}, "loaded_tasks"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        Libero(**options)


def test_more_than_the_50_official_episodes_are_refused():
    with pytest.raises(ValueError, match="holds 50 scenes"):
        Rollouts(Libero(), episodes=51, split="test")


def test_an_init_file_that_holds_more_than_an_array_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "states", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(print))
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        read_array(tmp_path / "states")
