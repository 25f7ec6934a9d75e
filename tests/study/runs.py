"""Small real runs, and the configs that name their parts."""

import warnings
from pathlib import Path

import torch
import yaml
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, random_split

from lightning_vla_eval import SamplerPolicy
from lightning_vla_eval.cli.main import main
from tests.slider import Slider
from tests.toys import CHUNK, Chaotic, Counter, Demos, Flow


class Hooked(Flow):
    """Its scores are wrong unless every hook runs."""

    def __init__(self, gain: float = 2.0):
        super().__init__()
        self.save_hyperparameters()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"action": self.hparams.gain * batch["action"]}


class Split(LightningDataModule):
    """It holds out other items for each training seed, and has a scale that only its state brings back."""

    def setup(self, stage):
        if stage == "fit":
            self.training, self.held_out = random_split(Demos(24), [16, 8])
            self.scale = 1.0

    def train_dataloader(self):
        self.scale = 3.0
        return DataLoader(self.training, 4)

    def val_dataloader(self):
        return DataLoader(self.held_out, 4)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch | {"observation.state": self.scale * batch["observation.state"]}

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state_dict):
        self.scale = state_dict["scale"]


class Watched(Slider):
    """Notes each episode that starts in this process, and is interrupted when ``patience`` runs out."""

    started, patience = [], None

    def __init__(self, max_steps: int = 12):
        super().__init__(max_steps=max_steps)

    def protocol(self):
        return {"max_steps": self.max_steps}

    def maybe_break(self, where, key):
        if where == "reset":
            if len(Watched.started) == Watched.patience:
                raise KeyboardInterrupt
            Watched.started.append(key)


def callback(**options):
    rollouts = {"suite": {"class_path": "tests.study.runs.Watched"}, "workers": 0, "episodes": 4}
    return {"class_path": "lightning_vla_eval.VLAEvalCallback", "init_args": {"rollouts": rollouts} | options}


def write_config(model="tests.toys.Counter", callbacks=None, file="config.yaml", **sections):
    trainer = {"callbacks": [callback()] if callbacks is None else callbacks} | sections.pop("trainer", {})
    Path(file).write_text(yaml.safe_dump({"model": {"class_path": model}, "trainer": trainer} | sections))
    return file


def fit(folder, seed=0, **trainer):
    """A run of ``Hooked`` with a checkpoint at steps 4 and 8."""
    saver = {"class_path": "ModelCheckpoint", "init_args": {"save_top_k": -1, "save_last": True}}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": str(folder), "name": "", "version": f"s{seed}"}}
    trainer |= {"max_epochs": 2, "logger": logger, "enable_progress_bar": False, "enable_model_summary": False}
    sections = {"data": {"class_path": "tests.study.runs.Split"}, "seed_everything": seed, "trainer": trainer}
    file = write_config("tests.study.runs.Hooked", [callback(), saver], Path(folder) / "given.yaml", **sections)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # LightningCLI's own
        main(["fit", "--config", str(file)])
    return Path(folder) / f"s{seed}"


def save_counter(path, count, step=1, **contents):
    """A checkpoint whose policy slides at ``0.05 * count``."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {"count": torch.tensor(float(count))}, "global_step": step} | contents, path)
    return str(path)


def load_speed(path):
    speed = float((path / "speed.txt").read_text())
    return SamplerPolicy(lambda observation: torch.full((len(observation["observation.state"]), *CHUNK), speed))


def load_chaotic(path):
    """Its result for a row does not depend on the batch, and shows any change in the last bit of its inputs."""
    torch.manual_seed(torch.load(path, weights_only=True)["global_step"])
    network = Chaotic(13, 4)

    def row_by_row(observation, noise):
        states = observation["observation.state"]
        return torch.cat([network({"observation.state": a[None]}, b[None]) for a, b in zip(states, noise, strict=True)])

    return SamplerPolicy(row_by_row, noise_shape=CHUNK)


def load_counter(path):
    module = Counter()
    module.load_state_dict(torch.load(path, weights_only=True)["state_dict"])
    return module
