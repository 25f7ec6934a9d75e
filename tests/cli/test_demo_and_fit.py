from pathlib import Path

import pytest

from lightning_vla_eval import read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from tests.toys import ROOT

SMALL = ["--trainer.max_steps=4", "--data.demonstrations=3", "--data.held_out=2", "--trainer.enable_progress_bar=false"]


def test_the_demo_ends_with_the_best_checkpoint_s_table_on_fresh_scenes(capsys):
    main(["demo", "--output", "my runs", "--steps=4", "--demonstrations=3", "--validation_episodes=1", "--episodes=2"])
    output = capsys.readouterr().out
    (validation,), (test,) = read_records("my runs/version_0"), read_records("my runs/version_0/test")
    assert len(test.episodes) == 22 and all(episode.condition in output for episode in test.episodes)
    assert not {episode.scene for episode in test.episodes} & {episode.scene for episode in validation.episodes}
    assert "95% interval" in output and "--logdir 'my runs'" in output


@pytest.mark.parametrize(
    ("overlay", "monitor"),
    [([], "rollout/score"), ([f"--config={ROOT}/configs/held_out_only.yaml"], "val/robust_action_error")],
)
def test_fit_runs_the_shipped_configs(overlay, monitor):
    Path("small.yaml").write_text((ROOT / "configs/minivla.yaml").read_text().replace("episodes: 30", "episodes: 1"))
    main(["fit", "--config=small.yaml", *overlay, *SMALL])
    (best,) = Path("runs/minivla").glob("**/*step=4.ckpt")
    assert monitor in [state.get("monitor") for state in load_checkpoint(best)["callbacks"].values()]
    assert bool(list(Path("runs").glob("**/episodes.jsonl"))) == (monitor == "rollout/score")


def test_watch_follows_the_shipped_config_that_has_no_callback():
    Path("small.yaml").write_text((ROOT / "configs/watched.yaml").read_text().replace("steps: 500", "steps: 4"))
    main(["fit", "--config=small.yaml", *SMALL])
    main(["watch", "runs/watched/version_0", "--suite", "Tabletop", "--episodes", "1", "--patience", "0"])
    (evaluation,) = read_records("runs/watched/version_0/watch")
    assert (evaluation.step, evaluation.training_seed, evaluation.protocol["split"]) == (4, 0, "validation")
    assert load_checkpoint("runs/watched/version_0/watch/best.ckpt")["global_step"] == 4
