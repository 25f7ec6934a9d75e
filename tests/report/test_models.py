"""Runs, branches and models, from real Trainers."""

import json
import random
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_vla_eval import Evaluator, RunWriter, VLAEvalCallback, read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.records.recipes import as_recipe, differing_settings
from lightning_vla_eval.report.choice import Choice
from lightning_vla_eval.report.content import build_reports
from lightning_vla_eval.report.overview import overview
from tests.analysis.records import build_report, episodes, write
from tests.toys import Counter, constant_policy, loader, make_trainer, slider

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming")
LOGS = "lightning_logs"


class Learner(Counter):
    """Only ``lr`` is recorded, so ``sign`` stands for a change that no setting shows."""

    def __init__(self, lr=4.0, **hidden):
        super().__init__()
        self.lr, self._sign = lr, hidden.get("sign", 1)

    def training_step(self, batch, batch_idx):
        return -self.count * self._sign * self.lr


@pytest.fixture(autouse=True)
def _no_seed_of_another_test(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "")
    monkeypatch.delenv("PL_GLOBAL_SEED")


def train(module, steps=4, seed=0, resume=None, data=None, **options):
    torch.seed() if seed is None else torch.manual_seed(seed)
    callbacks = VLAEvalCallback(rollouts=slider(conditions=[])), ModelCheckpoint(filename="{step}", save_top_k=-1)
    trainer = make_trainer(*callbacks, max_steps=steps, **{"logger": CSVLogger(".")} | options)
    trainer.fit(module, data or loader(8), ckpt_path=resume)
    return Path(trainer.checkpoint_callback.dirpath)


def shown(report):
    return report.source.model.name, report.source.steps, report.conditions[0].mean


def test_models_stand_apart_under_their_settings_with_their_seeds_pooled(capsys):
    for lr, seed in [(4.0, 0), (0.0, 0), (4.0, 1), (0.0, 1)]:
        train(Learner(lr), seed=seed)
    assert [*map(shown, build_reports([LOGS]))] == [("lr=4.0", {0: 4, 1: 4}, 1), ("lr=0.0", {0: 4, 1: 4}, 0)]
    assert build_report([LOGS], choice=Choice(ignore=["lr"])).seeds == [0, 1]

    main(["report", LOGS, "--model", "lr=0.0", "--against_model", "1", "--json"])
    assert json.loads(capsys.readouterr().out)["comparison"]["conditions"][0]["gap"] == -1
    with pytest.raises(SystemExit, match=r"Choose one with --model: 1: lr=4\.0; 2: lr=0\.0"):
        main(["report", LOGS, "--against_model", "1"])

    main(["report", LOGS, "--output", "out"])
    assert all("lr=0.0" in file.read_text() and "lr=4.0" in file.read_text() for file in Path("out").iterdir())
    for name in ("report.csv", "report.json"):
        assert [*map(shown, build_reports([f"out/{name}"]))] == [("lr=4.0", {}, 1), ("lr=0.0", {}, 0)]


def test_the_size_of_the_data_and_the_batch_are_settings_too():
    for seed, data in enumerate([loader(40), loader(38), loader(8), loader(40, batch_size=2)]):
        train(Learner(), seed=seed, data=data)
    assert [report.seeds for report in build_reports([LOGS])] == [[0, 1], [2], [3]]


def test_runs_without_a_seed_get_short_names():
    train(Learner(), seed=None), train(Learner(), seed=None)
    assert build_report([LOGS]).seeds == ["run 1", "run 2"]


def test_a_seed_that_is_set_again_does_not_hide_the_runs_own():
    class FixedSplit(LightningDataModule):
        def setup(self, stage):
            torch.manual_seed(42)

        def train_dataloader(self):
            return loader(8)

    for seed in (1, 2):
        train(Learner(), seed=seed, data=FixedSplit())
        seed_everything(seed)
        train(Learner(), seed=42, logger=CSVLogger("again"))
    assert build_report([LOGS]).seeds == build_report(["again"]).seeds == [1, 2]


def test_a_seed_that_is_trained_twice_is_never_pooled():
    train(Learner()), train(Learner(sign=-1))
    report = build_report([LOGS])
    assert shown(report) == ("", {0: 4}, 0) and "6/6 at step 4" in report.notes[0]


@pytest.mark.parametrize("version", [None, 0])
def test_after_a_rollback_the_live_branch_is_shown_and_the_other_is_kept(version):
    saved = train(Learner(sign=-0.1), steps=8, logger=CSVLogger(".", version=version))
    train(Learner(), steps=6, resume=saved / "step=2.ckpt", logger=CSVLogger(".", version=version))
    report = build_report([LOGS])
    assert shown(report) == ("", {0: 6}, 1) and "(steps 4, 6, 8)" in report.notes[0]
    abandoned = read_records(saved.parent)[0].branch.id
    assert shown(build_report([LOGS], choice=Choice(run=abandoned))) == ("", {0: 8}, 0)


def test_forks_stand_apart_and_a_resume_is_one_run():
    start = train(Learner(1.0), steps=2) / "step=2.ckpt"
    first, good = start.parents[1], train(Learner(), steps=6, resume=start).parent
    assert build_report([first, good]).baseline is None and len(build_report([LOGS]).notes) == 2

    bad = train(Learner(sign=-1), steps=6, resume=start).parent
    assert build_report([good, bad]).comparison[0].contrast.gap == 1
    assert shown(build_report([LOGS])) == ("", {0: 6}, 0)
    train(Learner(5.0), steps=6, resume=start)
    assert [*map(shown, build_reports([LOGS]))] == [("lr=4.0", {0: 6}, 0), ("lr=5.0", {0: 6}, 1)]


def test_each_run_has_a_folder_of_its_own_under_any_logger_or_none():
    for version in ("abc", "xyz"):
        like_wandb = type("Remote", (DummyLogger,), {"save_dir": ".", "name": "project", "version": version})
        assert len(read_records(train(Learner(), logger=like_wandb()).parent)) == 2
        train(Learner(), logger=False, default_root_dir="bare")
    assert [len({each.run for each in read_records(file)}) for file in Path().rglob("episodes.jsonl")] == [1] * 4
    assert len(read_records("bare")) == 4


def test_a_loop_of_ones_own_records_its_recipe_and_its_rollbacks():
    def write_all(writer, speeds):
        with Evaluator(rollouts=slider(conditions=[])) as evaluator, writer:
            for step, speed in speeds.items():
                writer.write(evaluator.evaluate(constant_policy(speed)), step)
        return writer.run

    run = write_all(RunWriter("a", 0, recipe=Namespace(lr=1, seed=0)), {1: 0, 2: 0, 3: 0})
    write_all(RunWriter("a", 0, run), {2: 1})
    write_all(RunWriter("b", 1, recipe={"lr": 2, "seed": 1}), {3: 0})
    assert [*map(shown, build_reports(["."]))] == [("lr=1", {0: 2}, 1), ("lr=2", {1: 3}, 0)]


def test_a_test_scene_that_was_played_in_validation_is_named_with_the_rate_on_the_rest():
    write("run", episodes({"in_distribution": "11"}), split="validation")
    write("run", episodes({"in_distribution": "1100"}), split="test")
    note = build_report(["run"]).notes[0]
    assert "2 of the 4 test scenes were also played" in note and "has 0/2" in note


def test_a_report_keeps_the_file_that_it_replaces():
    write("run")
    Path("notes.md").write_text("mine")
    for _ in range(2):
        main(["report", "run", "--output", "notes.md"])
    assert [file.read_text() for file in Path().glob("notes.*.md")] == ["mine"]


@pytest.mark.parametrize("seed", range(20))
def test_a_recipe_shows_any_changed_setting_and_no_secret(seed):
    rng = random.Random(seed)
    path = [rng.choice(["net", "head", "opt"]) for _ in range(rng.randint(0, 4))]

    def recipe(value, run):
        settings = {"size": value, "seed": run, "output_dir": Path(f"out/{run}"), "hf_token": "hush"}
        for key in reversed(path):
            settings = rng.choice([dict, Namespace])(**{key: settings})
        return as_recipe(settings)

    one, other = rng.sample([1, 2.5, "a", None, [1, 2], [2, 1], Path("x"), float("nan"), torch.nn.ReLU()], 2)
    assert differing_settings([recipe(one, 0), json.loads(json.dumps(recipe(one, 1)))]) == []
    assert differing_settings([recipe(one, 0), recipe(other, 1)]) == [".".join([*path, "size"])]
    assert "hush" not in str(recipe(one, 0))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("model,task,successes,trials;A,,,;,x,8,10;,y,6,10;B,,,;,x,1,10", {"A": [(14, 20)], "B": [(1, 10)]}),
        ("model,seed,successes,trials;A,0,8,10;B,-,n/a,n/a;,1,2,10", {"A": [(8, 10)], "B": [(2, 10)]}),
        ("task,successes,trials;x,8,10;y,6,10;Both of them,14,20", {"": [(14, 20)]}),
        ("task,success rate (%),trials;x,80,10;y,60,10;Macro avg,70,10", {"": [(14, 20)]}),
        ("condition,seed,successes,trials;in_distribution,0,8,10;,1,6,10;,pooled,14,20", {"": [(8, 10), (6, 10)]}),
    ],
)
def test_a_sheets_headings_and_totals_go_to_no_wrong_model(rows, expected):
    Path("sheet.csv").write_text(rows.replace(";", "\n"))
    found = {each.source.model.name: each.conditions[0].seeds for each in build_reports(["sheet.csv"])}
    assert {name: [(row.successes, row.trials) for row in seeds] for name, seeds in found.items()} == expected


def test_the_list_of_models_compares_one_condition():
    rows = [f"{cells},{seed}" for cells in ("A,in_distribution,18,20", "B,dim,5,20") for seed in (0, 1)]
    Path("sheet.csv").write_text("\n".join(["model,condition,successes,trials,seed", *rows]))
    assert [row[-1] for row in overview(build_reports(["sheet.csv"])).tables[0].rows] == ["0.900", "n/a"]


def test_a_fork_of_a_finished_run_leaves_its_model_whole():
    saved = train(Learner(), seed=0)
    train(Learner(), seed=1)
    train(Learner(5.0), steps=6, resume=saved / "step=2.ckpt")
    train(Learner(6.0), steps=6, resume="lightning_logs/version_1/checkpoints/step=4.ckpt")
    assert [each.source.steps for each in build_reports([LOGS])][1:] == [{0: 6}, {1: 6}]
    assert build_reports([LOGS])[0].source.steps == {0: 4, 1: 4}


def test_a_call_of_validate_neither_hides_a_run_nor_takes_its_name():
    trainer = make_trainer(
        VLAEvalCallback(rollouts=slider(conditions=[])), ModelCheckpoint(save_top_k=-1), logger=CSVLogger(".")
    )
    torch.manual_seed(0)
    trainer.fit(module := Learner(), loader(8))
    trainer.validate(module, verbose=False)
    trainer.validate(Learner(0.5), verbose=False)
    early = min(Path(LOGS).rglob("*.ckpt"))
    make_trainer(VLAEvalCallback(rollouts=slider(conditions=[])), logger=CSVLogger(".")).validate(
        Learner(), ckpt_path=early, verbose=False
    )
    assert [shown(each)[1:] for each in build_reports([LOGS])] == [({0: 4}, 1), ({0: 4}, 0)]


def test_runs_of_one_process_that_was_never_seeded_are_seeds(monkeypatch):
    monkeypatch.setattr(torch, "initial_seed", lambda: 2**60)
    train(Learner()), train(Learner())
    assert build_report([LOGS]).seeds == ["run 1", "run 2"]


def test_a_lazy_layer_is_no_obstacle():
    module = Learner()
    module.unused = torch.nn.LazyLinear(1)
    module.on_train_batch_start = lambda *_: module.unused(torch.zeros(1)) is None or None
    assert train(module).exists()


@pytest.mark.parametrize(
    ("one", "other", "differ"),
    [
        ({"weights_of_loss": torch.ones(2)}, {"weights_of_loss": torch.zeros(2)}, True),
        ({"episodes": [*range(2500)], "gain": 1}, {"episodes": [*range(2500)], "gain": 2}, True),
        ({"pretrained_checkpoint_dir": "a"}, {"pretrained_checkpoint_dir": "b"}, True),
        ({"image_key": "top"}, {"image_key": "wrist"}, True),
        ({"name": "bc_seed0", "output_path": "o/0"}, {"name": "bc_seed1", "output_path": "o/1"}, False),
        ({"stats": {"x": 1}, "action_mean": [0.1]}, {"stats": {"x": 2}, "action_mean": [0.2]}, False),
        ({"wandb_key": "a" * 40, "hfToken": "b"}, {}, False),
    ],
)
def test_which_settings_make_another_model(one, other, differ):
    assert bool(differing_settings([as_recipe(one), as_recipe(other)])) == differ
