"""Records the tabletop's demonstrator, and serves its demonstrations as batches in LeRobot's format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.sim import IN_DISTRIBUTION, Scene
from lightning_vla_eval.sim.simulator import Job, Observed, Simulator, play_episode
from lightning_vla_eval.suites.tabletop import Tabletop
from lightning_vla_eval.suites.tabletop.demonstrator import demonstrate

# A split of its own, so that no evaluation plays a demonstration's scene.
_SPLIT = "demonstrations"
_ACTION_NOISE = 0.3
MAX_DEMONSTRATIONS = 20_000


@dataclass(frozen=True)
class Demonstration:
    """One successful episode: ``images`` ``(T, 3, 64, 64)`` uint8, and the ``states`` and ``actions`` of each step."""

    episode: int
    instruction: str
    images: np.ndarray
    states: np.ndarray
    true_states: np.ndarray
    actions: np.ndarray


def record(episodes: Iterable[int], seed: int) -> Iterator[Demonstration]:
    """Play the demonstrator on these episodes, and yield the successful ones."""
    simulator = Simulator(Tabletop(true_state=True))
    for episode in episodes:
        if demonstration := _record(simulator, Scene(seed, _SPLIT, Tabletop.tasks[0].name, episode)):
            yield demonstration


def _record(simulator: Simulator, scene: Scene) -> Demonstration | None:
    """Play one episode. A noisy action runs and the clean one is the label, which teaches recovery."""
    rng, steps = scene.rng("demonstrator"), []
    habit = rng.uniform(-1, 1)

    def act(observed: Observed) -> np.ndarray:
        image, state, true_state = observed.observation.values()
        action = np.array(demonstrate(true_state.tolist(), habit), dtype=np.float32)
        steps.append((observed.start.instruction, image.transpose(2, 0, 1), state, true_state, action))
        return (action + _ACTION_NOISE * rng.standard_normal(2))[None]

    done = play_episode(simulator.handle, Job(scene, IN_DISTRIBUTION.name), act)
    if done is None or done.outcome != "success":
        return None
    instructions, *columns = zip(*steps, strict=True)
    return Demonstration(scene.episode, instructions[0], *map(np.array, columns))


class Chunks:
    """Each step's observation, with the next ``chunk`` actions. Past an episode's end, its last action pads them."""

    def __init__(self, demonstrations: Sequence[Demonstration], chunk: int, true_state: bool = False) -> None:
        def column(name: str) -> torch.Tensor:
            return torch.from_numpy(np.concatenate([getattr(shown, name) for shown in demonstrations]))

        lengths = torch.tensor([len(shown.actions) for shown in demonstrations])
        wanted = torch.arange(int(lengths.sum()))[:, None] + torch.arange(chunk)
        last = (lengths.cumsum(0) - 1).repeat_interleave(lengths)[:, None]
        self._tasks = [shown.instruction for shown in demonstrations for _ in shown.actions]
        self._columns = {
            "observation.images.top": column("images"),
            "observation.state": column("states"),
            "action": column("actions")[wanted.minimum(last)],
            "action_is_pad": wanted > last,
            "episode_index": torch.tensor([shown.episode for shown in demonstrations]).repeat_interleave(lengths),
            "frame_index": torch.cat([torch.arange(length) for length in lengths.tolist()]),
        }
        if true_state:
            self._columns["observation.environment_state"] = column("true_states")

    def batch(self, indices: Sequence[int]) -> dict[str, Any]:
        """The steps at ``indices``, as one batch in LeRobot's keys."""
        rows = torch.tensor(indices)
        batch: dict[str, Any] = {key: values.index_select(0, rows) for key, values in self._columns.items()}
        batch["observation.images.top"] = batch["observation.images.top"].float().div_(255)
        return batch | {"task": [self._tasks[index] for index in indices]}

    def loader(self, batch_size: int, shuffle: bool = False) -> DataLoader:
        """A loader that gathers each batch in one go, which is several times faster than item by item."""
        indices: Any = range(len(self._tasks))
        return DataLoader(indices, batch_size, shuffle, collate_fn=self.batch)


class TabletopData(LightningDataModule):
    """A data module of scripted demonstrations on the tabletop, which holds out whole episodes for validation.

    It records the episodes in memory when a loader is first asked for, and keeps the successful ones. A batch has
    LeRobot's keys:

    - ``observation.images.top``: ``(B, 3, 64, 64)``, from 0 to 1.
    - ``observation.state``: ``(B, 2)``, the pusher's x and y in metres.
    - ``task``: ``B`` instructions.
    - ``action``: ``(B, chunk, 2)``, the pusher's velocities, from -1 to 1.
    - ``action_is_pad``: ``(B, chunk)``, True past the episode's end.
    - ``episode_index`` and ``frame_index``: ``(B,)``.

    Args:
        demonstrations: episodes to train on.
        held_out: further episodes, for validation.
        batch_size: of both loaders.
        chunk: actions in a chunk.
        true_state: also give ``observation.environment_state``.
        seed: picks the layouts.

    Example:
        >>> data = TabletopData(demonstrations=2, held_out=1, batch_size=4)
        >>> next(iter(data.val_dataloader()))["action"].shape
        torch.Size([4, 8, 2])
    """

    def __init__(
        self,
        demonstrations: int = 1000,
        held_out: int = 60,
        batch_size: int = 128,
        chunk: int = 8,
        true_state: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        for name, count in (("demonstrations", demonstrations), ("held_out", held_out), ("chunk", chunk)):
            check_count(name, count)
        if demonstrations + held_out > MAX_DEMONSTRATIONS:
            raise InputError(f"At most {MAX_DEMONSTRATIONS:,} demonstrations fit, got {demonstrations + held_out:,}.")
        self._episodes = {"held_out": range(held_out), "training": range(held_out, held_out + demonstrations)}
        self._batch_size, self._chunk, self._true_state, self._seed = batch_size, chunk, true_state, seed
        self._recorded: dict[str, Chunks] = {}

    def train_dataloader(self) -> DataLoader:
        """The training episodes' steps, shuffled."""
        return self._chunks("training").loader(self._batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        """The held-out episodes' steps, in order."""
        return self._chunks("held_out").loader(self._batch_size)

    def _chunks(self, part: str) -> Chunks:
        if part not in self._recorded:
            make = _cached_chunks if part == "held_out" else _record_chunks
            self._recorded[part] = make(self._episodes[part], self._seed, self._chunk, self._true_state)
        return self._recorded[part]


def _record_chunks(episodes: range, seed: int, chunk: int, true_state: bool) -> Chunks:
    progress = tqdm(episodes, "Demonstrations", delay=1.0, leave=False, disable=None)
    return Chunks(list(record(progress, seed)), chunk, true_state)


# The commands build a data module for each checkpoint, and recording takes longer than scoring.
_cached_chunks = lru_cache(maxsize=1)(_record_chunks)
