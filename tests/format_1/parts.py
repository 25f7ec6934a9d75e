"""The model, data and suite behind the stored files. Their progress files hold this file's digest: do not edit it."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader

from lightning_vla_eval import SamplerPolicy
from tests.slider import Slider

CHUNK = (2, 1)


class Model(LightningModule):
    """Starts at rest, and learns to slide as fast as the demonstrations."""

    def __init__(self, learning_rate: float = 0.04, spread: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(CHUNK))
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, observation):
        return self.bias + self.weight * observation["observation.state"][:, :1, None]

    def training_step(self, batch, batch_idx):
        return (self(batch) - batch["action"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.learning_rate)

    def sample(self, observation, noise):
        return self(observation) + self.hparams.spread * noise

    def configure_eval_policy(self):
        return SamplerPolicy(self.sample, noise_shape=CHUNK)


class Data(LightningDataModule):
    """Eight episodes of four frames, half of them held out. The actions' standard deviation is far from 1."""

    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        self.frames = [
            {
                "observation.state": torch.tensor([torch.rand((), generator=generator), episode, step]),
                "action": 0.6 + 0.4 * torch.rand(CHUNK, generator=generator),
                "episode_index": episode,
            }
            for episode in range(8)
            for step in range(4)
        ]

    def train_dataloader(self):
        return DataLoader(self.frames[:16], 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.frames[16:], 4)


class Track(Slider):
    """The slider, with arguments that a config can give."""

    def __init__(self, max_steps: int = 12):
        super().__init__(max_steps=max_steps)

    def protocol(self):
        return {"max_steps": self.max_steps}
