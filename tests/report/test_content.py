"""Which records a report shows, and what it refuses to pool."""

import pytest

from lightning_vla_eval.report.choice import Choice
from tests.analysis.records import build_report, episodes, write, write_scores


def reference(letters):
    return {"in_distribution": letters}


def rates(report):
    return [seed.rate for seed in report.conditions[0].seeds]


def has_note(report, words):
    return any(words in note for note in report.notes)


def test_seeds_stand_at_the_latest_step_that_all_have(tmp_path):
    for seed, step, letters in [
        (0, 100, "1000"),
        (0, 200, "1100"),
        (0, 300, "1111"),
        (1, 100, "0000"),
        (1, 200, "1110"),
    ]:
        write(tmp_path / str(seed), reference(letters), seed=seed, step=step)
    assert rates(build_report([tmp_path])) == [0.5, 0.75]
    assert rates(build_report([tmp_path], choice=Choice(step=100))) == [0.25, 0]
    assert rates(build_report([tmp_path], choice=Choice(step="last"))) == [1, 0.75]
    with pytest.raises(ValueError, match="step 300: seed 0 has 100, 200, 300; seed 1 has 100, 200"):
        build_report([tmp_path], choice=Choice(step=300))


def test_the_test_split_comes_first_and_another_is_flagged(tmp_path):
    write(tmp_path, reference("1111"), split="validation")
    write(tmp_path / "test", reference("1100"))
    test, validation = build_report([tmp_path]), build_report([tmp_path], choice=Choice(split="validation"))
    assert (rates(test), rates(validation)) == ([0.5], [1])
    assert has_note(validation, "validation scenes") and not has_note(test, "scenes. If")


def test_a_validate_call_after_a_fit_is_shown_alone(tmp_path):
    write(tmp_path, reference("0000"), split="validation", run="fit")
    write(tmp_path, reference("1111"), split="validation", run="later")
    report = build_report([tmp_path])
    assert rates(report) == [1] and has_note(report, "--run fit")
    assert rates(build_report([tmp_path], choice=Choice(run="fit"))) == [0]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"seed": 1, "step": 200}, "share no step.*--step last"),
        ({"seed": 1, "split": "validation"}, "share no split"),
        ({"seed": 1, "execute": 8}, "execute is 4 against 8"),
        ({"seed": 1, "settings": {"cameras": 2}}, "cameras is None against 2"),
        ({"seed": 1, "outcomes": episodes({"in_distribution": "1", "dim": "1"}, task="pull")}, "list of tasks"),
        ({"seed": 1, "outcomes": reference("1111")}, "seeds do not match: dim has 0, but in_distribution has 0, 1"),
        ({"seed": 1, "name": "ema"}, "--name: '', 'ema'"),
    ],
)
def test_what_differs_is_never_pooled(tmp_path, other, cause):
    write(tmp_path / "a")
    write(tmp_path / "b", **other)
    with pytest.raises(ValueError, match=cause):
        build_report([tmp_path])


def test_settings_that_change_no_result_may_differ(tmp_path):
    write(tmp_path / "a", reference("1100"))
    write(tmp_path / "b", reference("111110"), seed=1, workers=8, timeout=5.0, max_batch=2, episodes=6)
    report = build_report([tmp_path])
    assert rates(report) == [0.5, 5 / 6] and not report.notes


def test_a_single_seed_and_broken_episodes_are_flagged(tmp_path):
    write(tmp_path, reference("1ee0"))
    report = build_report([tmp_path / "episodes.jsonl"])
    assert rates(report) == [0.5] and has_note(report, "Single seed") and has_note(report, "broke in 2 episodes")


def test_an_unfinished_evaluation_is_left_out_aloud(tmp_path):
    write(tmp_path, reference("1100"))
    write(tmp_path, reference("1111"), step=200)
    file = tmp_path / "episodes.jsonl"
    file.write_bytes(file.read_bytes()[:-30])
    report = build_report([tmp_path])
    assert rates(report) == [0.5] and has_note(report, "step 200")


def test_two_paths_with_the_same_seeds_are_compared(tmp_path):
    write(tmp_path / "new", reference("1111"), run="new", execute=2)
    write(tmp_path / "old", reference("1000"), run="old")
    report = build_report([tmp_path / "new", tmp_path / "old"])
    assert report.comparison[0].contrast.gap == 0.75 and has_note(report, "execute is 2 against 4")


def test_runs_on_different_scenes_are_not_compared(tmp_path):
    write(tmp_path / "new")
    write(tmp_path / "old", split="validation")
    with pytest.raises(ValueError, match="different scenes"):
        build_report([tmp_path / "new"], [tmp_path / "old"])


def test_several_suites_and_tasks_get_their_own_rates(tmp_path):
    parts = [("a", "goal", "11"), ("b", "goal", "10"), ("c", "object", "00")]
    write(tmp_path, [e for task, suite, letters in parts for e in episodes(reference(letters), task, suite)])
    report = build_report([tmp_path])
    assert [(part.name, part.mean) for part in report.suites] == [("goal", 0.75), ("object", 0)]
    assert [(part.name, part.mean) for part in report.tasks] == [("a", 1), ("b", 0.5), ("c", 0)]


def test_metrics_are_ranked_at_the_steps_with_rollouts_under_one_protocol(tmp_path):
    write_scores(tmp_path, energy_score=[4, 0, 1, 2, 3], action_mse=[5, 4, 3, 2, 1])
    for step, letters in [(100, "0000"), (300, "1111"), (400, "1110"), (500, "1100")]:
        write(tmp_path, reference(letters), step=step, split="validation")
    write(tmp_path / "test", reference("0000"), step=300)
    [curves] = build_report([tmp_path]).curves
    energy, mse = curves.agreements["energy_score"], curves.agreements["action_mse"]
    assert list(curves.success) == [100, 300, 400, 500]
    assert (energy.rank_correlation, energy.success_lost, mse.success_lost) == pytest.approx((1, 0, 0.5))


def test_a_run_without_rollouts_still_shows_its_contraction(tmp_path):
    falling = [6, 5, 4, 3, 2, 1]
    write_scores(
        tmp_path, 0, "/dataloader_idx_1", energy_score=falling[::-1], action_mse=falling, sample_spread=falling
    )
    report = build_report([tmp_path])
    assert not report.conditions and has_note(report, "Contraction") and has_note(report, "dataloader_idx_1")
