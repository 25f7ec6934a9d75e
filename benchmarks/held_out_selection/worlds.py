"""Each world's simulator, demonstrations and encoder."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from simulators import Obstacle, meta_world, pusht
from torch import nn

from lightning_vla_eval.minivla import MiniVLA
from lightning_vla_eval.minivla.data import Chunks, record
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.suites import GymSuite, Tabletop

sys.path.append(str(Path(__file__).parents[2] / "examples" / "pusht"))
import features as pusht_features
from demonstrations import CHUNK, HISTORY, Demonstrations

#: A run with few demonstrations also holds few out, as its user would.
HELD_OUT = {"many": 20, "few": 10}


class Budget(NamedTuple):
    many: int
    few: int
    steps: int
    batch_size: int
    episodes: int


BUDGETS = {
    "tabletop-state": Budget(many=500, few=20, steps=6000, batch_size=256, episodes=400),
    "tabletop-pixels": Budget(many=1000, few=100, steps=4000, batch_size=128, episodes=400),
    "pusht": Budget(many=186, few=60, steps=20000, batch_size=256, episodes=200),
    "metaworld": Budget(many=100, few=10, steps=6000, batch_size=256, episodes=200),
    "obstacle": Budget(many=200, few=20, steps=2000, batch_size=128, episodes=400),
}


class World(NamedTuple):
    """``batch(rows)`` gives those steps in LeRobot's keys. The first ``held_out`` steps are never trained on."""

    suite: Suite
    batch: Callable[[list[int]], dict[str, Any]]
    steps: int
    held_out: int
    encoder: "Encoder"


class Encoder(nn.Module):
    """Standardises fixed features and the actions, by the training data's statistics."""

    history = 1

    def __init__(self, read: Callable[[Any], torch.Tensor], training: dict[str, Any]) -> None:
        super().__init__()
        self.read, self.features = read, read(training).shape[1]
        self.spread, self.centre = torch.std_mean(read(training), dim=0)
        self.action_spread, self.action_centre = torch.std_mean(training["action"][:, 0], dim=0)
        self.action_spread.clamp_(min=0.1)

    def forward(self, observation):
        return (self.read(observation) - self.centre) / self.spread.clamp(min=0.01)

    def to_model(self, actions, context):
        return (actions - self.action_centre) / self.action_spread

    def from_model(self, values, context):
        return values * self.action_spread + self.action_centre


class PixelEncoder(Encoder):
    """MiniVLA's encoder of the image and the instruction, which trains with the head."""

    def __init__(self, training: dict[str, Any]) -> None:
        super().__init__(lambda observation: observation["observation.state"], training)
        self.network, self.features = MiniVLA(), 256
        self.network.trunk = self.network.trunk[:1]  # the head brings the hidden layers

    def forward(self, observation):
        return self.network.encode(observation)


class PushTEncoder(nn.Module):
    """The features of examples/pusht."""

    history, features = HISTORY, pusht_features.FEATURES
    forward = staticmethod(pusht_features.encode)
    to_model, from_model = staticmethod(pusht_features.to_model), staticmethod(pusht_features.from_model)


def budget_of(world: str) -> Budget:
    return BUDGETS["metaworld" if world.startswith("metaworld") else world]


def build_world(name: str, amount: str, seed: int, folder: Path, pusht_file: Path) -> World:
    """The world with ``"many"`` or ``"few"`` demonstrations. ``folder`` keeps those that take time to record."""
    count = HELD_OUT[amount] + getattr(budget_of(name), amount)
    if name.startswith("tabletop"):
        shown = list(record(range(count), seed))
        lengths, chunks = [len(each.actions) for each in shown], Chunks(shown, CHUNK, true_state=True)
        total, held_out = sum(lengths), sum(lengths[: HELD_OUT[amount]])
        sample = chunks.batch(range(held_out, min(total, held_out + 4000)))
        encoder = PixelEncoder(sample) if name.endswith("pixels") else Encoder(_tabletop_features, sample)
        return World(Tabletop(true_state=True), chunks.batch, total, held_out, encoder)
    if name == "pusht":
        suite, file = GymSuite(pusht, success=lambda step: step.info["coverage"] > 0.85, name=name), pusht_file
    else:
        make = Obstacle if name == "obstacle" else partial(meta_world, name.removeprefix("metaworld-"))
        suite, file = GymSuite(make, success="success", max_steps=200, reuse_env=True, name=name), folder / "demos.npz"
        if not file.exists():
            np.savez(file, **_record(make(), count, seed))
    columns = Demonstrations(file).columns
    episodes = columns["episode_index"]
    chosen = np.random.default_rng(seed).permutation(int(episodes.max()) + 1)[:count]
    steps = [(episodes == episode).nonzero()[:, 0] for episode in chosen]
    columns = {key: column[torch.cat(steps)] for key, column in columns.items()}
    total, held_out = sum(map(len, steps)), sum(map(len, steps[: HELD_OUT[amount]]))
    if name != "pusht":
        columns["observation.state"] = columns["observation.state"][:, -1]

    def batch(rows):
        return {key: column[torch.as_tensor(rows)] for key, column in columns.items()}

    read = (lambda observation: observation["observation.state"]) if name == "obstacle" else _meta_world_features
    encoder = PushTEncoder() if name == "pusht" else Encoder(read, batch(range(held_out, total)))
    return World(suite, batch, total, held_out, encoder)


def _tabletop_features(observation):
    pusher, puck, goal = observation["observation.environment_state"][:, :6].split(2, dim=1)
    return torch.cat([pusher, puck - pusher, (20 * (puck - pusher)).tanh(), goal - puck], dim=1)


def _meta_world_features(observation):
    state = observation["observation.state"]
    hand, thing, goal = state[:, :3], state[:, 4:7], state[:, -3:]
    return torch.cat([state[:, :7], thing - hand, (20 * (thing - hand)).tanh(), goal - thing], dim=1)


def _record(env, count: int, seed: int) -> dict[str, np.ndarray]:
    """Successful episodes of the env's expert. As a person would, it varies its pace and its hand wavers."""
    rng, states, actions, ends = np.random.default_rng(seed), [], [], []
    np.random.seed(seed)  # Meta-World draws its scenes from here
    while len(ends) < count:
        (state, _), steps = env.reset(seed=int(rng.integers(2**31))), []
        pace, tremor, expert = rng.uniform(0.7, 1), np.zeros(env.action_space.shape), env.make_expert(rng)
        for _ in range(200):
            tremor = 0.8 * tremor + 0.06 * rng.standard_normal(len(tremor))
            action = expert(state.copy()).clip(-1, 1)
            action[:3] = (pace * action + tremor)[:3].clip(-1, 1)  # a fourth value is the gripper
            steps.append((state, action))
            state, _, ended, _, info = env.step(action)
            if info["success"]:
                states += [state for state, _ in steps]
                actions += [action for _, action in steps]
                ends.append(len(states))
            if info["success"] or ended:
                break
    return {"state": np.array(states), "action": np.array(actions), "episode_ends": np.array(ends)}
