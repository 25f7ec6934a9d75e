"""Three ways to predict a chunk of actions, on the same trunk."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, silu

from lightning_vla_eval import FlowPolicy, SamplerPolicy

WIDTH = 256


def trunk(inputs, outputs):
    hidden = [layer for size in (inputs, WIDTH, WIDTH) for layer in (nn.Linear(size, WIDTH), nn.SiLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Head(nn.Module):
    """Reads the first ``features`` values of a context, and gives chunks of ``shape``."""

    def __init__(self, features, shape):
        super().__init__()
        self.features, self.shape, self.values = features, shape, shape[0] * shape[1]

    def policy(self, encode, to_model, from_model, history):
        def sample(context, noise):
            return from_model(self.sample(context, noise), context)

        return SamplerPolicy(sample, encode=encode, noise_shape=self.shape, history=history)


class Regression(Head):
    """Predicts the mean chunk, whatever the noise."""

    def __init__(self, features, shape):
        super().__init__(features, shape)
        self.net = trunk(features, self.values)

    def loss(self, context, chunks):
        return mse_loss(self.sample(context, None), chunks)

    def sample(self, context, noise):
        return self.net(context[:, : self.features]).unflatten(1, self.shape)


class Flow(Head):
    """Carries noise to a chunk along a learned velocity field."""

    def __init__(self, features, shape):
        super().__init__(features, shape)
        self.net = trunk(features + self.values + 1, self.values)

    def velocity(self, context, x, t):
        return self.net(torch.cat([context[:, : self.features], x.flatten(1), 4 * t[:, None] - 2], dim=1)).view_as(x)

    def loss(self, context, chunks):
        noise, t = torch.randn_like(chunks), torch.rand_like(chunks[:, 0, 0])
        return mse_loss(self.velocity(context, noise.lerp(chunks, t[:, None, None]), t), chunks - noise)

    def policy(self, encode, to_model, from_model, history, steps=10):
        return FlowPolicy(
            self.velocity,
            encode=encode,
            noise_shape=self.shape,
            convention="noise_at_zero",
            steps=steps,
            to_model=to_model,
            from_model=from_model,
            history=history,
        )


class Tokens(Head):
    """Draws a chunk's values one after another, each from 65 bins and given those before it."""

    def __init__(self, features, shape, bins=65, width=96):
        super().__init__(features, shape)
        self.net = trunk(features, width)
        self.earlier = nn.Linear(self.values, self.values * width)
        self.readout = nn.Parameter(torch.randn(self.values, width, bins) / width)
        # Fine near 0, where most values are, and out to 10.
        self.register_buffer("centres", torch.linspace(-3, 3, bins).sinh())
        self.register_buffer("is_earlier", torch.ones(self.values, self.values).tril(-1).repeat_interleave(width, 0))

    def loss(self, context, chunks):
        tokens = torch.bucketize(chunks.flatten(1).contiguous(), (self.centres[1:] + self.centres[:-1]) / 2)
        before = nn.functional.linear(self.centres[tokens], self.earlier.weight * self.is_earlier, self.earlier.bias)
        hidden = silu(self.net(context[:, : self.features])[:, None] + before.unflatten(1, (self.values, -1)))
        logits = hidden.transpose(0, 1) @ self.readout
        return cross_entropy(logits.flatten(0, 1), tokens.T.flatten())

    def sample(self, context, noise):
        summary, quantiles = self.net(context[:, : self.features]), torch.special.ndtr(noise.flatten(1))
        values = torch.zeros_like(quantiles)  # those not drawn yet stay at 0, and so have no effect
        layers = zip(self.earlier.weight.chunk(self.values), self.earlier.bias.chunk(self.values), strict=True)
        for position, (weight, bias) in enumerate(layers):
            logits = silu(summary + nn.functional.linear(values, weight, bias)) @ self.readout[position]
            cumulative = logits.softmax(dim=1).cumsum(dim=1)
            values[:, position] = self.centres[(cumulative[:, :-1] < quantiles[:, position, None]).sum(dim=1)]
        return values.view_as(noise)
