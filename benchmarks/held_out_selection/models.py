"""The models: a world's encoder under one of four heads. Three of the heads are those of examples/pusht."""

import math

import torch
from torch import nn
from worlds import CHUNK, World

# isort: split
from heads import Flow, Head, Regression, Tokens  # on the path that `worlds` adds

STEPS = 10


class FlowHead(Flow):
    def sample(self, context, x):
        """The policy's Euler steps, for a loss on the samples."""
        for step in range(STEPS):
            x = x + self.velocity(context, x, torch.full((len(x),), step / STEPS)) / STEPS
        return x


class Diffusion(Flow):
    """Diffusion with a cosine schedule and v-prediction, sampled by DDIM. Its network is the flow head's."""

    policy = Head.policy

    def loss(self, context, chunks):
        noise, t = torch.randn_like(chunks), torch.rand(len(chunks))
        angle = t[:, None, None] * math.pi / 2
        v = self.velocity(context, angle.cos() * chunks + angle.sin() * noise, t)
        return nn.functional.mse_loss(v, angle.cos() * noise - angle.sin() * chunks)

    def sample(self, context, x):
        turn = math.pi / 2 / STEPS
        for step in range(STEPS, 0, -1):
            x = math.cos(turn) * x - math.sin(turn) * self.velocity(context, x, torch.full((len(x),), step / STEPS))
        return x


HEADS = {"flow": FlowHead, "diffusion": Diffusion, "tokens": Tokens, "regression": Regression}


class Model(nn.Module):
    def __init__(self, head: str, world: World) -> None:
        super().__init__()
        self.encoder = world.encoder
        self.head = HEADS[head](world.encoder.features, (CHUNK, world.batch([0])["action"].shape[-1]))

    def inputs(self, batch):
        """The head's context and target."""
        context = self.encoder(batch)
        return context, self.encoder.to_model(batch["action"], context)

    def policy(self):
        return self.head.policy(self.encoder, self.encoder.to_model, self.encoder.from_model, self.encoder.history)
