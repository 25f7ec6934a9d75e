"""What the networks read of a PushT state, and the frame in which they give their actions."""

import torch

FEATURES = 14
#: A typical move of the target from one step to the next, in pixels.
STRIDE = 10.0


def _points(pairs):
    return torch.view_as_complex(pairs.contiguous())


def encode(observation):
    """Features for the network, then the pusher's place and the block's heading, which anchor the actions."""
    state = observation["observation.state"]
    pusher, block = _points(state[..., :2]), _points(state[..., 2:4])
    heading = torch.polar(torch.ones_like(state[..., 4]), state[..., 4])
    now, centre = heading[:, -1], 256 + 256j
    features = [
        (pusher[:, -1] - centre) / 100,
        (block[:, -1] - centre) / 50,
        now,
        (pusher - block)[:, -1] / now / 30,
        (centre - block[:, -1]) / now / 30,
        (pusher[:, -1] - pusher[:, 0]) / now / STRIDE,
        (block[:, -1] - block[:, 0]) / now / STRIDE,
    ]
    return torch.view_as_real(torch.stack([*features, pusher[:, -1], now], dim=1)).flatten(1)


def to_model(actions, context):
    """Targets in pixels, as moves from the one before, seen from the block."""
    pusher, heading = _points(context[:, FEATURES:].unflatten(1, (2, 2))).split(1, dim=1)
    return torch.view_as_real(_points(actions).diff(prepend=pusher) / heading / STRIDE)


def from_model(moves, context):
    pusher, heading = _points(context[:, FEATURES:].unflatten(1, (2, 2))).split(1, dim=1)
    return torch.view_as_real(pusher + STRIDE * heading * _points(moves).cumsum(dim=1))
