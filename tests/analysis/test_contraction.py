import json
import math

import numpy as np
import pytest

from lightning_vla_eval.analysis.trends import contraction
from lightning_vla_eval.records import HeldOutScores, RecordWriter, read_scores

KEYS = ("val/energy_score", "val/action_mse", "val/sample_spread")
TIME = np.linspace(0, 1, 30)[:, None]


def history(log_values, ending=""):
    keys = [key + ending for key in KEYS]
    return [
        HeldOutScores("run", None, step, 0, dict(zip(keys, row, strict=True)))
        for step, row in enumerate(np.exp(log_values))
    ]


def learning_then(slopes):
    return np.exp(-10 * TIME) / 2 + np.maximum(TIME - 0.4, 0) * slopes


def test_a_contraction_is_named_through_noise():
    generator = np.random.default_rng(0)
    for _ in range(20):
        finding = contraction(history(learning_then([0.25, -0.2, -0.6]) + generator.normal(0, 0.01, (30, 3))))
        assert "to step 29 action MSE fell" in finding


@pytest.mark.parametrize("slopes", [[-0.2, -0.2, -0.6], [0.25, 0.2, -0.6], [0.25, -0.2, 0.6], [0.02, -0.2, -0.6]])
def test_all_three_curves_must_move_and_by_enough_to_matter(slopes):
    assert contraction(history(learning_then(slopes))) is None


def test_noise_is_no_contraction_even_where_it_moves_the_three_curves_together():
    generator = np.random.default_rng(0)
    runs = [history(generator.normal(0, 0.05, (30, 1)) * [1, -1, -1]) for _ in range(100)]
    assert sum(any(contraction(run[:length]) for length in range(1, 31)) for run in runs) <= 2


def test_it_names_the_loader_and_keeps_quiet_on_missing_or_diverged_scores():
    curves = learning_then([0.25, -0.2, -0.6])
    assert "in dataloader_idx_1" in contraction(history(curves, "/dataloader_idx_1"))
    assert contraction(history(np.vstack([curves, [np.nan] * 3]))) is None
    assert contraction([HeldOutScores("run", None, step, 0, {KEYS[0]: step}) for step in range(9)]) is None
    assert contraction([]) is None


def test_scores_survive_nan_a_torn_line_and_a_resume(tmp_path):
    file = tmp_path / "held_out.jsonl"
    RecordWriter(tmp_path).add(HeldOutScores("run", None, 1, 0, {"val/a": 1.0}))
    file.write_text(file.read_text() + '{"format_version": 1, "ru')
    assert len(read_scores(tmp_path)) == 1
    RecordWriter(tmp_path).add(HeldOutScores("run", None, 2, 0, {"val/a": math.nan}))
    RecordWriter(tmp_path).add(HeldOutScores("run", None, 1, 0, {"val/a": 3.0}))
    first, second = read_scores(file)
    assert first.scores == {"val/a": 3.0}
    assert math.isnan(second.scores["val/a"])
    assert json.loads(file.read_text().splitlines()[1])["scores"] == {"val/a": None}


def test_scores_of_a_later_format_are_refused(tmp_path):
    (tmp_path / "held_out.jsonl").write_text('{"format_version": 3}\n')
    with pytest.raises(ValueError, match=r"line 1.*format version 1 or 2, got version 3"):
        read_scores(tmp_path)
