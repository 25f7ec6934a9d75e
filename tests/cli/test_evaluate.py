import json
from pathlib import Path

import pytest

from lightning_vla_eval import read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.records import read_scores
from tests.study.runs import fit, save_counter, write_config

SCRIPTED = """
import torch
from lightning_vla_eval import SamplerPolicy
from lightning_vla_eval.suites.tabletop.demonstrator import demonstrate

def load(path):
    def sample(observation):
        return torch.tensor([[demonstrate(row, 1.0)] for row in observation["observation.environment_state"].tolist()])
    return SamplerPolicy(sample)
"""


def test_several_seeds_make_one_table_that_report_reads(tmp_path, capsys):
    runs = [str(fit(tmp_path, seed)) for seed in (0, 1)]
    main(["evaluate", *runs, "--config", "given.yaml", "--episodes", "3", "--conditions", "slow"])
    (folder,) = Path("runs/evaluate").iterdir()
    printed = capsys.readouterr().out
    assert f"Records go to {folder}" in printed and "seed 1" in printed and "val/energy_score" in printed

    main(["report", str(folder), "--json"])
    rows = json.loads(capsys.readouterr().out)["conditions"]
    assert [(row["condition"], len(row["seeds"])) for row in rows] == [("in_distribution", 2), ("slow", 2)]

    # Each run's saved config says the same as the given one, so nothing is played again.
    main(["evaluate", *runs, "--episodes", "3", "--conditions", "slow"])
    assert capsys.readouterr().out.count("6 episodes were played earlier") == 4


def test_either_half_can_be_left_out(tmp_path):
    run = str(fit(tmp_path))
    main(["evaluate", run, "--episodes", "0", "--output", "scores"])
    main(["evaluate", run, "--max_examples", "0", "--output", "played"])
    assert len(read_scores("scores")) == len(read_records("played")) == 2
    assert not Path("scores/episodes.jsonl").exists() and not Path("played/held_out.jsonl").exists()


def test_a_users_own_policy_is_swept_in_a_worker_process(capsys):
    Path("my_scripted.py").write_text(SCRIPTED)
    Path("weights.bin").touch()
    suite = ["--suite", "lightning_vla_eval.suites.Tabletop", "--suite.true_state", "true", "--workers", "1"]
    sweep = ["--sweep", "pusher_speed=0.001,0.18", "--episodes", "5", "--output", "out"]
    main(["evaluate", "weights.bin", "--load", "my_scripted.load", *suite, *sweep])

    (critical,) = json.loads(Path("out/sweep.json").read_text())["critical"]
    assert critical["value"] == pytest.approx(0.18 - 0.2 * 0.179)
    assert "Success falls by 20 points at pusher_speed = 0.144" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--episodes", "-1"], "episodes must be a whole number"),
        (["--episodes", "0"], "nothing to evaluate"),
        (["--conditions", "fog"], "Unknown condition 'fog'"),
        (["--sweep", "speed=1"], "no numeric field"),
        (["--sweep", "speed=1", "--conditions", "slow"], "cannot go with"),
        (["--load", "absent.load"], "cannot be imported"),
        (["--load", "builtins.str", "--suite", "tests.study.runs.Watched"], "LightningModule or a Policy, got str"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--output", "config.yaml"], "must be a folder"),
    ],
)
def test_a_mistake_ends_in_one_message(options, message):
    write_config()
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", save_counter("a.ckpt", 1), *options])
