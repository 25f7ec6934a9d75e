"""What the first release stored opens whole. ``format_1/make.py`` made the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lightning_vla_eval import read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.records import read_scores
from lightning_vla_eval.study import evaluate_checkpoints, make_plan, select_checkpoint
from tests.analysis.records import build_report
from tests.toys import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:LightningCLI", "ignore:The dirpath has")
SAVED = Path("logs/version_0/checkpoints")


@pytest.fixture(autouse=True)
def _among_the_stored_files(_in_scratch_folder):
    shutil.copytree(ROOT / "tests/format_1", ".", dirs_exist_ok=True, copy_function=shutil.copy)


def outcomes(evaluation):
    return [(each.order, each.scene, each.outcome, each.steps) for each in evaluation.episodes]


def without_scale(config):
    """The same config as a user wrote it, with ``action_scale`` left at its default."""
    content = yaml.safe_load(Path(config).read_text())
    del content["trainer"]["callbacks"][0]["init_args"]["action_scale"]
    Path("mine.yaml").write_text(yaml.safe_dump(content))
    return "mine.yaml"


def test_every_stored_line_is_read():
    for file in Path().rglob("episodes.jsonl"):
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        episodes = [vars(episode) for each in read_records(file) for episode in each.episodes]
        assert len(episodes) == len(lines) and all(a.items() <= b.items() for a, b in zip(episodes, lines, strict=True))
    for file in Path().rglob("held_out.jsonl"):
        assert [each.scores for each in read_scores(file)] == [
            json.loads(x)["scores"] for x in file.read_text().splitlines()
        ]


def test_the_report_has_all_that_it_had(capsys):
    def is_within(old, new):
        if isinstance(old, dict):
            return all(
                is_within(value, new[key]) for key, value in old.items() if key not in ("format_version", "notes")
            )
        if isinstance(old, list):
            return len(old) == len(new) and all(map(is_within, old, new))
        return new == (pytest.approx(old) if isinstance(old, float) else old)

    main(["report", "logs/version_0", "--json"])
    assert is_within(json.loads(Path("report.json").read_text()), json.loads(capsys.readouterr().out))
    assert build_report(["report.json"]).conditions[0].mean == build_report(["logs/version_0"]).conditions[0].mean


def test_a_rollback_is_followed_and_other_settings_are_another_model():
    assert build_report(["logs"]).source.steps == {7: 8}
    shutil.copytree("logs/version_0", "logs/other")
    for name, old, new in [("config.yaml", "spread: 0.05", "spread: 0.5"), ("episodes.jsonl", '"run": "', '"run": "x')]:
        Path("logs/other", name).write_text(Path("logs/other", name).read_text().replace(old, new))
    Path("logs/other/held_out.jsonl").unlink()
    with pytest.raises(SystemExit, match=r"1: spread=0\.0?5; 2: spread=0\.0?5"):
        main(["report", "logs", "--model", "3"])


def test_a_resumed_run_keeps_its_id_its_seed_and_the_units_of_the_data():
    config = without_scale("logs/version_0/config.yaml")
    main(["fit", "--config", config, "--ckpt_path", str(SAVED / "step=8.ckpt"), "--trainer.max_steps", "16"])
    old, new = read_scores("logs/version_0")[-1], read_scores("logs/version_2")[-2]
    assert (new.key, new.training_seed, new.protocol["action_scale"]) == (old.key, 7, {"": None})
    assert new.scores["val/energy_score"] == pytest.approx(old.scores["val/energy_score"], rel=0.05)
    (curves,) = build_report(["logs"]).curves
    assert curves.steps == [4, 8, 12, 16]


def of_format_1(scores):
    return {key: score for key, score in scores.items() if "robust" not in key}


def test_checkpoints_reproduce_their_scores_and_make_a_table():
    results = evaluate_checkpoints(make_plan(["logs/version_0"], without_scale("logs/version_0/config.yaml")), "out")
    logged = {each.step: each.scores for each in read_scores("logs/version_0")}
    for each in (each for each in results if each.checkpoint.has_run_id):
        assert of_format_1(each.scores) == pytest.approx(logged[each.checkpoint.step], rel=1e-4) and not each.mismatch
    main(["evaluate", "logs/version_0", "--output", "table"])
    assert build_report(["table"]).source.steps == {7: 12}


def test_old_and_new_seeds_of_one_config_are_one_model():
    main(["fit", "--config", "logs/version_0/config.yaml", "--seed_everything", "8"])
    main(["evaluate", str(SAVED / "step=12.ckpt"), "logs/version_2/checkpoints/step=12.ckpt", "--output", "out"])
    assert build_report(["out"]).seeds == build_report(["logs/version_0", "logs/version_2"]).seeds == [7, 8]


def test_a_stopped_evaluation_goes_on():
    stored = Path("interrupted/held_out.jsonl").read_bytes()
    (scored,) = evaluate_checkpoints(make_plan([SAVED / "step=8.ckpt"]).playing(episodes=6), "interrupted")
    assert scored.reused >= 7 and outcomes(scored.evaluation) == outcomes(read_records("evaluated")[0])
    assert Path("interrupted/held_out.jsonl").read_bytes().startswith(stored)


def test_stored_episodes_that_no_longer_hold_are_played_anew(monkeypatch):
    monkeypatch.setattr("tests.format_1.parts.Model.sample", lambda self, observation, noise: 1 + 0 * noise)
    with pytest.warns(UserWarning, match="does not reproduce"):
        (scored,) = evaluate_checkpoints(make_plan([SAVED / "step=8.ckpt"]).playing(episodes=6), "evaluated")
    assert scored.reused == 0 and scored.outdated


def test_a_selection_is_repeated_from_its_episodes_and_its_file_is_kept():
    stored = Path("selected/selection.json").read_text()
    plan = make_plan(sorted(SAVED.glob("step=*"))).playing(episodes=6, conditions=["in_distribution"])
    selection = select_checkpoint(plan, "selected", budget=4)
    assert str(selection.winner.path) == json.loads(stored)["winner"] and selection.reused
    assert Path("selected/selection.1.json").read_text() == stored


def test_a_watcher_goes_on_in_its_own_units():
    before = json.loads(Path("watched/watch/watch.json").read_text())
    torch.save(
        torch.load("watched/checkpoints/step=8.ckpt", weights_only=True) | {"global_step": 16},
        "watched/checkpoints/step=16.ckpt",
    )
    options = ["--suite", "tests.format_1.parts.Track", "--episodes", "4", "--workers", "0", "--patience", "0"]
    main(["watch", "watched", *options, "--monitor", "val/energy_score"])

    after, scores = (
        json.loads(Path("watched/watch/watch.json").read_text()),
        {each.step: each for each in read_scores("watched/watch")},
    )
    assert after["best"] == before["best"] | {"value": pytest.approx(before["best"]["value"], rel=1e-4)}
    assert of_format_1(scores[16].scores) == pytest.approx(scores[8].scores, rel=1e-4)
    assert scores[16].run == before["run"]
    report = build_report(["watched"])
    assert report.curves[0].steps == [4, 8, 12, 16] and "robust_action_error" not in report.curves[0].agreements
    assert "Steps 4, 8 are not ranked" in " ".join(report.notes)
