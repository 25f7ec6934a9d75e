"""Small models, data and Trainers for the tests."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import lightning
import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from packaging.version import Version
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_vla_eval import FlowPolicy, Rollouts, SamplerPolicy
from tests.slider import Slider

ROOT = Path(__file__).parent.parent
CHUNK = (4, 1)
IS_OLD_LIGHTNING = Version(lightning.__version__) < Version("2.6")


def constant_policy(speed, steps=4):
    return SamplerPolicy(lambda observation: torch.full((len(observation["task"]), steps, 1), float(speed)))


def noisy_policy():
    return SamplerPolicy(lambda observation, noise: 0.4 + 0.6 * noise, noise_shape=CHUNK)


def slider(suite=None, **options):
    return Rollouts(suite or Slider(), **{"workers": 0} | options)


class Demos(Dataset):
    """LeRobot-style items that fit the slider."""

    def __init__(self, size=12, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.states = torch.rand(size, 3, generator=generator)
        self.actions = torch.rand(size, *CHUNK, generator=generator)

    def __len__(self):
        return len(self.states)

    def __getitem__(self, index):
        padding = torch.arange(CHUNK[0]) > index % 7
        return {"observation.state": self.states[index], "action": self.actions[index], "action_is_pad": padding}


class Episodes(Demos):
    """Items that say which episode and frame they are. The state holds the episode, the frame and the phase."""

    def __init__(self, lengths=(40,) * 6):
        super().__init__(sum(lengths))
        self.states = torch.tensor([[at, frame, frame / n] for at, n in enumerate(lengths) for frame in range(n)])
        self.actions = (self.states[:, 1, None, None] + torch.arange(CHUNK[0])[:, None]).sin()

    def __getitem__(self, index):
        episode, frame, _ = self.states[index].long()
        item = {"observation.state": self.states[index], "action": self.actions[index]}
        return item | {"episode_index": episode, "frame_index": frame}


class Stream(IterableDataset):
    def __init__(self, dataset, indices=None):
        self.dataset, self.indices = dataset, range(len(dataset)) if indices is None else indices

    def __iter__(self):
        return (self.dataset[index] for index in self.indices)


def loader(size=12, seed=0, batch_size=4, **options):
    return DataLoader(Demos(size, seed), batch_size, **options)


def held_out(size=10, **options):
    return loader(size, seed=1, **options)


class FlowMixin:
    """A flow model with dropout, batch norm and a frozen part."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.head = nn.Linear(13, 4)

    def encode(self, observation):
        return self.body(self.frozen(observation["observation.state"]))

    def velocity(self, context, x, t):
        return self.head(torch.cat([context, x.flatten(1), t[:, None]], dim=1)).view_as(x)

    def configure_eval_policy(self):
        return FlowPolicy(self.velocity, encode=self.encode, noise_shape=CHUNK, convention="noise_at_zero", steps=2)

    def training_step(self, batch, batch_idx):
        actions = batch["action"]
        noise, t = torch.randn_like(actions), torch.rand_like(actions[:, 0, 0])
        x = noise + t[:, None, None] * (actions - noise)
        return (self.velocity(self.encode(batch), x, t) - (actions - noise)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], lr=0.01)


class Flow(FlowMixin, LightningModule):
    pass


class FlowWithLoop(Flow):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val/action_mae", self.training_step(batch, batch_idx).abs(), batch_size=1)


def seeded(kind=Flow, seed=0):
    torch.manual_seed(seed)
    return kind()


class Counter(LightningModule):
    """Its one weight counts optimizer steps, and its policy plays that weight, so a score shows whose it is."""

    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()))

    def configure_eval_policy(self):
        return SamplerPolicy(
            lambda observation: (0.05 * self.count).expand(len(observation["observation.state"]), *CHUNK)
        )

    def training_step(self, batch, batch_idx):
        return -self.count

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Chaotic(nn.Linear):
    """Its odd width makes a CPU's result depend on the row's place, and its sine shows the last bit."""

    def forward(self, observation, noise):
        inputs = torch.cat([observation["observation.state"], noise.flatten(1).repeat(1, 3)[:, :10]], dim=1)
        return 0.4 + (1e7 * super().forward(inputs)).sin().view_as(noise)


class History(Callback):
    """``callback_metrics`` after each validation, by step."""

    def __init__(self):
        self.metrics = {}

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.metrics[trainer.global_step] = {key: value.item() for key, value in trainer.callback_metrics.items()}


def make_trainer(*callbacks, kind=Trainer, **options):
    has_checkpoint = any("Checkpoint" in type(callback).__name__ for callback in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    length = {} if "max_steps" in options else {"max_epochs": 2}
    return kind(callbacks=list(callbacks), **quiet | length | {"enable_checkpointing": has_checkpoint} | options)


def scores(metrics):
    """The keys that do not depend on the clock."""
    return {key: float(value) for key, value in metrics.items() if not key.endswith("seconds")}


def worker_processes(parent=None):
    children = (parent or psutil.Process()).children(recursive=True)
    return [child for child in children if is_running(child) and "popen_loky" in " ".join(child.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    return psutil.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )


def run_python(*arguments, **options):
    with start_python(*arguments, **options) as process:
        output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(size):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    return [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


@contextmanager
def running(*arguments, **options):
    """A Python process that does not outlive the block."""
    with start_python(*arguments, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def run_together(*arguments, environments, succeed=True):
    """One process for each environment. Returns their outputs."""
    with ExitStack() as stack:
        processes = [stack.enter_context(running(*arguments, env=environment)) for environment in environments]
        outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode == 0 for process in processes] == [succeed] * len(processes), "\n".join(outputs)
    return outputs


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def script(source):
    Path("script.py").write_text(textwrap.dedent(source))
    return "script.py"
