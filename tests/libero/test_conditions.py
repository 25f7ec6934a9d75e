import numpy as np
import pytest

from lightning_vla_eval.records import AXES
from lightning_vla_eval.suites.libero.conditions import CAMERAS, reword
from tests.libero.scenes import BY_NAME, SCENE, STATE, WRIST, differing, start, tasks

IDLE = np.array([0, 0, 0, 0, 0, 0, -1.0])
CHANGES = {
    "in_distribution": set(),
    "paraphrase": {"instruction"},
    "synonym": {"instruction"},
    "recoloured": {SCENE, WRIST},
    "objects_moved": {SCENE, WRIST, "objects"},
    "arm_moved": {SCENE, WRIST, STATE, "arm"},
    "camera_moved": {SCENE},
    "scene_camera_blocked": {SCENE},
    "wrist_camera_blocked": {WRIST},
    "dim_light": {SCENE, WRIST},
    "slower_arm": set(),
}


def test_there_is_a_condition_on_every_axis(suite):
    assert {condition.axis for condition in suite.conditions} == set(AXES)


def test_each_condition_changes_what_it_names_and_leaves_no_trace(env):
    def look(name):
        instruction = start(env, "libero_spatial_3", name).instruction
        arm, objects = np.split(env.world.data.qpos.copy(), [9])
        return env.observe() | {"instruction": instruction, "arm": arm, "objects": objects}

    reference = look("in_distribution")
    for name in reversed(BY_NAME):
        seen = look(name)
        changed = {key for key in ("instruction", "arm", "objects") if not np.array_equal(seen[key], reference[key])}
        assert changed | differing(seen, reference) == CHANGES[name], name


@pytest.mark.parametrize("task", tasks("libero_spatial_3", "libero_goal_7", "libero_10_9"))
def test_moved_and_drawn_scenes_are_at_rest_and_unsolved(env, task):
    def play(condition, split, episode):
        start(env, task, condition, episode, split)
        world = env.world
        places = [np.array([world.position(name) for name in world.env.objects_dict])]
        hand = world.data.site_xpos[world.arm.site].copy()
        assert not world.is_solved()
        assert [env.step(IDLE) for _ in range(10)] == [None] * 10
        assert np.linalg.norm(world.data.site_xpos[world.arm.site] - hand) < 0.005
        places.append(np.array([world.position(name) for name in world.env.objects_dict]))
        return np.array(places)

    for split, episode in [("test", 0), ("test", 1), ("validation", 0), ("selection", 0)]:
        reference, moved = play("in_distribution", split, episode), play("objects_moved", split, episode)
        before, after = moved - reference
        shifts = np.linalg.norm(before, axis=1).round(6)
        assert set(shifts) - {0.0} == {0.05}
        # Each goes on as it does where it was: none falls, tips or is pushed out of another.
        np.testing.assert_allclose(after, before, atol=0.002)
        np.testing.assert_allclose(play("arm_moved", split, episode), reference, atol=0.002)


def test_a_bowl_moves_with_the_box_that_it_stands_on_and_not_off_a_fixture(env):
    names = ["akita_black_bowl_1", "cookies_1", "akita_black_bowl_2"]
    places = []
    for condition in ("in_distribution", "objects_moved"):
        start(env, "libero_spatial_3", condition)
        places.append(np.array([env.world.position(name) for name in names]))
    bowl, box, on_cabinet = places[1] - places[0]
    assert np.linalg.norm(box) == pytest.approx(0.05, abs=1e-4)
    np.testing.assert_allclose([bowl, on_cabinet], [box, np.zeros(3)], atol=1e-4)


def test_the_black_bowl_stays_black(env):
    def colours(condition):
        start(env, "libero_spatial_3", condition)
        return [env.world.model.geom(name).rgba.tolist() for name in ("akita_black_bowl_1_g0", "plate_1_g0")]

    (bowl, plate), (tinted_bowl, tinted_plate) = colours("in_distribution"), colours("recoloured")
    assert tinted_bowl == bowl
    assert tinted_plate != plate


def test_the_slower_arm_covers_three_quarters_of_the_way_even_on_an_overlarge_action(env):
    def travel(condition):
        start(env, "libero_spatial_3", condition)
        origin = env.world.data.site_xpos[env.world.arm.site].copy()
        for _ in range(10):
            env.step(np.array([0, 5, 0, 0, 0, 0, -1.0]))
        return np.linalg.norm(env.world.data.site_xpos[env.world.arm.site] - origin)

    assert travel("slower_arm") / travel("in_distribution") == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("condition", ["camera_moved", "arm_moved"])
def test_a_frame_that_is_partly_redrawn_equals_one_drawn_whole(env, condition):
    start(env, "libero_spatial_3", condition)
    last = {}
    for action in np.random.default_rng(0).uniform(-1, 1, (4, 7)):
        for _ in range(8):
            env.step(action)
        for camera in CAMERAS.values():
            seen = env.world.seen()
            np.testing.assert_array_equal(env.cameras.render(seen, camera, last), env.cameras.draw(seen, camera))


@pytest.mark.parametrize("wording", ["paraphrase", "synonym"])
def test_all_40_tasks_have_a_new_wording_of_their_own(suite, wording):
    originals = {task.instruction for task in suite.tasks}
    assert len({reword(instruction, wording) for instruction in originals} - originals) == 40


def test_a_paraphrase_keeps_every_name_and_place(suite):
    sentence_words = {"pick", "up", "place", "put", "push", "turn", "both", "it", "and", "the", "in", "on", "of", "to"}
    for task in suite.tasks:
        kept = set(reword(task.instruction, "paraphrase").replace(",", "").replace("'s", "").split())
        assert set(task.instruction.split()) - sentence_words <= kept
