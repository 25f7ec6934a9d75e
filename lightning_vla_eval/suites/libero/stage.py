"""Shares a process's loaded tasks among its episodes, which take turns on them."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lightning_vla_eval.suites.gl import Display
from lightning_vla_eval.suites.libero.cameras import Cameras
from lightning_vla_eval.suites.libero.compiling import trim_heap
from lightning_vla_eval.suites.libero.protocols import LiberoProtocol
from lightning_vla_eval.suites.libero.redraw import LastFrame
from lightning_vla_eval.suites.libero.tasks import LiberoTask
from lightning_vla_eval.suites.libero.world import Snapshot, World


class LiberoSettings(Protocol):
    """The attributes of a ``Libero`` suite that its simulators read. ``Libero`` documents them."""

    tasks: Sequence[LiberoTask]
    settings: LiberoProtocol
    cameras: list[str]
    loaded_tasks: int
    true_state: bool


@dataclass(eq=False)
class Take:
    """What one episode keeps for itself. It refers to no loaded task, so it outlasts the unloading of its own.

    Attributes:
        snapshot: its state, while another episode has the task.
        frames: what each camera last showed it.
    """

    task: str
    is_over: bool = False
    snapshot: Snapshot | None = None
    frames: dict[str, LastFrame] = field(default_factory=dict)


@dataclass
class LoadedTask:
    """A task that is in memory, with its GL context and the episode whose state it holds."""

    world: World
    cameras: Cameras | None
    take: Take | None = None
    last_use: int = 0

    def hand_to(self, take: Take | None) -> None:
        """Set the present episode's state aside, and put in this one's if it has any."""
        if self.take is take:
            return
        if self.take:
            self.take.snapshot = self.world.snapshot()
        if take and take.snapshot:
            self.world.restore(take.snapshot)
        self.take = take

    def close(self) -> None:
        self.hand_to(None)
        if self.cameras:
            self.cameras.close()
        self.world.env.close()


class Stage:
    """Keeps up to ``loaded_tasks`` of a suite's tasks in memory, for any number of episodes."""

    def __init__(self, suite: LiberoSettings, display: Display) -> None:
        self._suite, self._display = suite, display
        self._tasks = {task.name: task for task in suite.tasks}
        self._loaded: dict[str, LoadedTask] = {}
        self._takes: set[Take] = set()
        self._uses = 0

    def enter(self, take: Take) -> LoadedTask:
        """The episode's task, loaded and in that episode's state. It stays so until another episode enters."""
        self._takes.add(take)
        if take.task not in self._loaded:
            self._load(take.task)
        loaded = self._loaded[take.task]
        loaded.hand_to(take)
        loaded.last_use = self._uses = self._uses + 1
        return loaded

    def forget(self, take: Take) -> None:
        """Drop an episode for good."""
        self._takes.discard(take)
        if (loaded := self._loaded.get(take.task)) and loaded.take is take:
            loaded.take = None

    def close_if_empty(self) -> None:
        """Unload every task, unless some episode remains."""
        while self._loaded and not self._takes:
            self._loaded.popitem()[1].close()

    def _load(self, name: str) -> None:
        suite = self._suite
        if len(self._loaded) >= suite.loaded_tasks:
            self._loaded.pop(self._least_needed()).close()
            gc.collect()
            trim_heap()
        world = World(self._tasks[name], suite.settings, self._display.backend, visible=bool(suite.cameras))
        cameras = Cameras(world.model, suite.settings.image_size, self._display) if suite.cameras else None
        self._loaded[name] = LoadedTask(world, cameras)

    def _least_needed(self) -> str:
        playing = {take.task for take in self._takes if not take.is_over}
        # The newest goes: evaluations run through the tasks in the same order, so the oldest is due soonest.
        if idle := [name for name in self._loaded if name not in playing]:
            return idle[-1]
        # An episode that was left unfinished looks like one that goes on, but for its age.
        return min(self._loaded, key=lambda name: self._loaded[name].last_use)
