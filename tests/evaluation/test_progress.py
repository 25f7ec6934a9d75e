import io
import itertools
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar

from lightning_vla_eval import VLAEvalCallback
from lightning_vla_eval.evaluation import inference
from tests.toys import IS_OLD_LIGHTNING, Counter, constant_policy, loader, make_trainer, slider


@pytest.fixture(autouse=True)
def _each_step_takes_twelve_seconds(monkeypatch):
    monkeypatch.setattr(inference, "time", SimpleNamespace(monotonic=itertools.count(step=12).__next__))


@pytest.mark.parametrize(
    ("total", "steps", "log"),
    [(2, 2, ""), (14, 7, "Work: 6/14 in 00:36\nWork: 12/14 in 01:12\n"), (None, 3, "Work: 6 in 00:36\n")],
)
def test_a_log_gets_a_plain_line_now_and_then(capsys, total, steps, log):
    with inference.progress_bar("Work", total) as advance:
        for _ in range(steps):
            advance(2)
    assert capsys.readouterr() == ("", log)


@pytest.mark.parametrize("bar", [TQDMProgressBar] + [RichProgressBar] * (not IS_OLD_LIGHTNING))
def test_a_trainers_log_gets_those_lines_under_either_bar(bar, capsys):
    callback = VLAEvalCallback(lambda _: constant_policy(1), rollouts=slider(episodes=2))
    make_trainer(callback, bar(), enable_progress_bar=True).fit(Counter(), loader())
    log = capsys.readouterr().err
    assert "Rollouts: 3/6 in 00:36\n" in log and not {"\r", "\x1b"} & set(log)


def test_a_notebook_keeps_the_bar(monkeypatch):
    monkeypatch.setattr("sys.stderr", type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    assert inference.can_redraw()
