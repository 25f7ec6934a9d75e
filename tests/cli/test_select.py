import json
import math
from pathlib import Path

import pytest
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from lightning_vla_eval import read_records
from lightning_vla_eval.cli.main import main
from tests.analysis.records import build_report
from tests.study.runs import callback, save_counter, write_config
from tests.toys import Episodes


@pytest.fixture
def checkpoints():
    return [save_counter(f"run/step={step}.ckpt", count, step) for step, count in enumerate((3, 19, 6))]


def test_the_winner_is_printed_last_and_its_confirmation_stored(checkpoints, capsys):
    options = ["--budget", "6", "--episodes", "5", "--conditions", "slow", "--output", "out"]
    main(["select", *checkpoints, "--config", write_config(), *options])

    assert capsys.readouterr().out.endswith("Best checkpoint: run/step=1.ckpt\n")
    (confirmed,) = read_records("out")
    assert (confirmed.step, len(confirmed.episodes)) == (1, 10)


def test_a_choice_needs_a_simulator_or_held_out_data_and_a_budget(checkpoints):
    with pytest.raises(SystemExit, match="nothing to evaluate"):
        main(["select", "run", "--config", write_config(callbacks=[])])
    with pytest.raises(SystemExit, match="budget must be"):
        main(["select", "run", "--config", write_config(), "--budget", "0"])


class Steady(LightningDataModule):
    """Demonstrations of about 0.5, in episodes that differ."""

    def __init__(self, episodes: int = 8):
        super().__init__()
        self.data = Episodes((10,) * episodes)
        self.data.actions = 0.5 + 0.1 * self.data.actions + 0.02 * (self.data.states[:, :1, None] - 3.5)

    def val_dataloader(self):
        return DataLoader(self.data, 16)


def without_simulator(file="config.yaml", episodes=8, **options):
    data = {"class_path": "tests.cli.test_select.Steady", "init_args": {"episodes": episodes}}
    return write_config(callbacks=[callback(**options)], data=data, file=str(file))


@pytest.mark.filterwarnings("ignore:All 8 samples", "ignore:The policy gave non-finite")
@pytest.mark.parametrize(("options", "rollouts"), [([], {"rollouts": None}), (["--episodes", "0"], {})])
def test_without_a_simulator_the_held_out_data_ranks_and_gives_a_shortlist(capsys, options, rollouts):
    for step, count in enumerate((2, 10.05, 10.6, math.nan, 17), start=1):
        save_counter(f"run/step={step}.ckpt", count, step)
    main(["select", "run", "--config", without_simulator(**rollouts), "--output", "out", *options])

    printed, stored = capsys.readouterr().out, json.loads(Path("out/selection.json").read_text())
    assert printed.endswith("Best checkpoint: run/step=2.ckpt\n")
    assert "The data cannot separate it from step=3.ckpt:" in printed
    assert [Path(path).name for path in stored["shortlist"]] == ["step=2.ckpt", "step=3.ckpt"]
    assert [each["checkpoint"]["step"] for each in stored["entrants"]] == [2, 3, 5, 1, 4]
    (curves,) = build_report(["out"]).curves
    assert [each.step for each in curves.ranking.shortlist] == [2, 3]


@pytest.mark.filterwarnings("ignore:All 8 samples")
def test_checkpoints_that_hold_out_other_data_are_not_ranked():
    for run, episodes in (("a", 8), ("b", 6)):
        save_counter(f"{run}/checkpoints/last.ckpt", episodes)
        without_simulator(f"{run}/config.yaml", episodes, rollouts=None, action_scale=None)
    with pytest.raises(SystemExit, match="cannot be compared: they hold out other data"):
        main(["select", "a", "b"])
