"""Random sequences of commands, in which every printed figure must equal a fresh evaluation's.

``HISTORIES=200 pytest tests/study/test_random_histories.py`` tries more of them.
"""

import importlib
import json
import os
import random
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from lightning_vla_eval import Evaluator, SamplerPolicy
from lightning_vla_eval.cli.main import main
from tests.study.runs import Watched, callback, write_config
from tests.toys import CHUNK, Counter, Demos, loader, slider

LOGS = "lightning_logs"
LINE = re.compile(
    r"^(?:Step (\d+), )?(\S+\.ckpt): (\d+)/(\d+) in distribution, val/robust_action_error ([\d.e+-]+\d)", re.M
)


def policy_at(count):
    """It depends on a data file everywhere, and on an imported file in one episode."""
    gain, lucky = float(Path("gain.txt").read_text()), importlib.import_module("history_head").LUCKY

    def sample(observation, noise):
        state = observation["observation.state"]
        return (gain * 0.05 * count + (state[:, 1] == lucky))[:, None, None] + 0.01 * noise

    return SamplerPolicy(sample, noise_shape=CHUNK)


def held_out():
    return DataLoader(Demos(6, int(Path("data.txt").read_text())), 6)


class Model(Counter):
    def __init__(self, rate: float = 1.0):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        return -self.count * self.hparams.rate * (0.5 + torch.rand(()))

    def configure_eval_policy(self):
        return policy_at(self.count)


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader(8)

    def val_dataloader(self):
        return held_out()


@dataclass(eq=False)
class Fit:
    """One call of ``fit``. ``successes`` has what validation gave at each step that led to its end."""

    folder: Path
    seed: int
    rate: float
    scale: list
    successes: dict
    ancestors: list
    start: int

    @property
    def first(self):
        return (self.ancestors or [self])[0]


class History:
    def __init__(self, seed, capsys):
        self.rng, self.capsys, self.fits, self.written = random.Random(seed), capsys, [], {}
        #: The fit, the step and the weight of each checkpoint file.
        self.saved = {}
        for name, text in {"gain.txt": "1", "data.txt": "1", "history_head.py": "LUCKY = -1"}.items():
            Path(name).write_text(text)
        saver = {"class_path": "ModelCheckpoint", "init_args": {"filename": "{step}", "save_top_k": -1}}
        logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}
        trainer = {"logger": logger, "enable_progress_bar": False, "enable_model_summary": False}
        data = {"class_path": f"{__name__}.Data"}
        write_config(f"{__name__}.Model", [callback(), saver], data=data, trainer=trainer)

    def run(self, *arguments):
        self.capsys.readouterr()
        main([*map(str, arguments)])
        return self.capsys.readouterr().out

    def fresh(self, count, split, episodes, scale="std"):
        rollouts = slider(Watched(), split=split, episodes=episodes, conditions=[])
        with Evaluator(dataloader=held_out(), rollouts=rollouts, action_scale=scale) as evaluator:
            result = evaluator.evaluate(policy_at(count))
        return (
            round(result.metrics["rollout/success"] * episodes),
            result.metrics["val/robust_action_error"],
            evaluator.scales[""],
        )

    def check_lines(self, printed, split, episodes):
        lines = LINE.findall(printed)
        for step, path, successes, trials, score in lines:
            fit, its_step, count = self.saved[Path(path)]
            expected = self.fresh(count, split, episodes, fit.scale)
            assert (int(successes), int(trials), score) == (expected[0], episodes, f"{expected[1]:.4g}")
            assert step in ("", str(its_step))
        return lines

    def fit(self, start=None, rate=None):
        parent, step, _ = self.saved[start] if start else (None, 0, None)
        seed, rate = self.rng.randrange(3), rate or self.rng.choice([1.0, 3.0])
        options = ["--trainer.max_steps", step + 2 * self.rng.randint(1, 2), *(["--ckpt_path", start] if start else [])]
        # After --ckpt_path, LightningCLI takes the checkpoint's hyperparameters in some versions.
        self.run("fit", "--config", "config.yaml", "--seed_everything", seed, "--model.rate", rate, *options)
        fit = Fit(Path(LOGS, f"version_{len(self.fits)}"), seed, rate, self.fresh(0, "test", 1)[2], {}, [], step)
        if parent:
            fit.seed, fit.scale, fit.ancestors = parent.seed, parent.scale, [*parent.ancestors, parent]
            fit.successes = {at: count for at, count in parent.successes.items() if at <= step}
        for path in fit.folder.rglob("*.ckpt"):
            contents = torch.load(path, weights_only=True)
            self.saved[path] = _, at, count = fit, contents["global_step"], contents["state_dict"]["count"]
            fit.successes[at], fit.rate = self.fresh(count, "validation", 4)[0], contents["hyper_parameters"]["rate"]
        self.fits.append(fit)

    def resume(self):
        start = self.rng.choice(sorted(self.saved))
        self.fit(start, self.saved[start][0].rate)

    def fork(self):
        self.fit(self.rng.choice(sorted(self.saved)))

    def edit(self):
        name = self.rng.choice(["gain.txt", "data.txt", "history_head.py"])
        Path(name).write_text(f"LUCKY = {self.rng.randrange(3, 6)}" if ".py" in name else str(self.rng.randint(1, 3)))
        importlib.reload(sys.modules["history_head"])

    def overwrite(self):
        source = self.rng.choice(sorted(self.saved))
        if (target := source.with_name("latest.ckpt")) != source:
            shutil.copy(source, target)
            self.saved[target] = self.saved[source]

    def some_work(self):
        paths = self.rng.sample(sorted(self.saved)[-4:], min(len(self.saved), self.rng.randint(1, 3)))
        return paths, self.rng.choice([2, 6]), self.rng.choice([[], ["--output", "out"], ["--output", "out"]])

    def evaluate(self, work=None):
        paths, episodes, output = work or self.some_work()
        printed = self.run("evaluate", *paths, "--episodes", episodes, "--conditions", "in_distribution", *output)
        lines = self.check_lines(printed, "test", episodes)
        assert len(lines) == len({(fit.first, step, float(count)) for fit, step, count in map(self.saved.get, paths)})
        rates = {f"{int(line[2]) / episodes:.2f}" for line in lines}
        assert set() < set(re.findall(r"(\d\.\d\d) \(\d\.\d\d-", printed)) <= rates

    def kill(self):
        work, Watched.patience = self.some_work(), len(Watched.started) + self.rng.randint(1, 16)
        with suppress(SystemExit):
            self.run("evaluate", *work[0], "--episodes", work[1], "--conditions", "in_distribution", *work[2])
        Watched.patience = None
        if self.rng.random() < 0.5:
            self.edit()
        self.evaluate(work)

    def select(self):
        paths, episodes, output = self.some_work()
        printed = self.run("select", *paths, "--budget", 4, "--episodes", episodes, *output)
        assert len(self.check_lines(printed, "test", episodes)) == 1
        folder = Path(re.search(r"Records go to (\S+)", printed)[1])
        for entrant in json.loads((folder / "selection.json").read_text())["entrants"]:
            if played := entrant["episodes"]:
                count = self.saved[Path(entrant["checkpoint"]["path"])][2]
                assert entrant["successes"] == self.fresh(count, "selection", played)[0]

    def watch(self):
        fit = self.rng.choice(self.fits)
        printed = self.run("watch", fit.folder, "--patience", 0)
        self.check_lines(printed, "validation", 4)
        best = torch.load(fit.folder / "watch/best.ckpt", weights_only=True)
        assert f"from step {best['global_step']}:" in printed

    def ends(self, models):
        """The fits that the report shows, by the rules of docs/report.md. ``models`` are those found before."""
        ends = []
        for fit in reversed(self.fits):
            later = [end for end in ends if end.first is fit.first]
            lines = [[*end.ancestors, end] for end in later if fit in end.ancestors]
            left_at = [min(each.start for each in line[line.index(fit) + 1 :]) for line in lines]
            own = [count for step, count in sorted(fit.successes.items()) if step > fit.start]
            stands_alone = not lines or own[-1] >= max(own) / 2
            if lines and max(fit.successes) <= max(left_at):
                stands_alone = any(each.rate == fit.rate and each.first is not fit.first for each in models)
            if stands_alone and all(end.rate != fit.rate for end in later):
                ends.append(fit)
        return ends

    def report(self):
        ends = self.ends(self.ends([]))
        expected = {}
        for fit in reversed(ends):  # of the runs with one recipe and seed, the latest
            expected.setdefault(fit.rate, {})[fit.seed] = max(fit.successes.items())
        document = json.loads(self.run("report", LOGS, "--step", "last", "--json"))
        shown = {
            float(model["model"].removeprefix("rate=") or ends[0].rate): {
                row["seed"]: (where["step"], row["successes"])
                for where, row in zip(model["evaluations"], model["conditions"][0]["seeds"], strict=True)
            }
            for model in document.get("models", [document])
        }
        assert shown == expected

    def check_nothing_is_lost(self):
        now = {
            file: file.read_bytes()
            for pattern in ("*.jsonl", "*.yaml", "selection*.json")
            for file in Path().rglob(pattern)
        }
        for file, content in self.written.items():
            assert content in now.values() or now[file].startswith(content), file
        self.written = now


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", "3"))))
def test_every_printed_figure_is_a_fresh_evaluations(seed, capsys, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    sys.modules.pop("history_head", None)
    history = History(seed, capsys)
    commands = [
        "fit",
        "resume",
        "fork",
        "edit",
        "overwrite",
        "evaluate",
        "evaluate",
        "select",
        "watch",
        "kill",
        "report",
    ]
    steps = [*commands, *history.rng.choices(commands, k=5)]
    for command in ["fit", *history.rng.sample(steps, len(steps)), "report"]:
        getattr(history, command)()
        history.check_nothing_is_lost()
