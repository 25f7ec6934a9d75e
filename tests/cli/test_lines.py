from pathlib import Path

from lightning_vla_eval.cli.checkpoints import scored_line
from lightning_vla_eval.evaluation.result import held_out_key
from lightning_vla_eval.study import Scored
from lightning_vla_eval.study.checkpoints import Checkpoint


def test_each_loader_s_score_is_shown_under_the_callback_s_key():
    scores = {
        held_out_key(name, f"loader_{loader}"): loader + 0.5
        for loader in (0, 1)
        for name in ("energy_score", "reverse_kl")
    }
    line = scored_line(Scored(Checkpoint(Path("a.ckpt"), "digest", "run", 1, 0), scores, None, 0))
    assert line == "a.ckpt: val/energy_score/loader_0 0.5, val/energy_score/loader_1 1.5"
