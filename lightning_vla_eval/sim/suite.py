"""A benchmark: its tasks, its conditions and its defaults."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_vla_eval.sim.condition import IN_DISTRIBUTION, Condition
from lightning_vla_eval.sim.environment import Environment


@dataclass(frozen=True)
class Task:
    """One job in a suite. ``name`` seeds its scenes; ``suite`` names its group, in a suite that holds several."""

    name: str
    suite: str | None = None


class Suite(ABC):
    """Describes a benchmark. It is pickled to the worker processes, so it holds no simulator."""

    #: Recorded with each episode.
    name: str = "custom"
    #: Must hold one named ``in_distribution``: the reference.
    conditions: Sequence[Condition] = (IN_DISTRIBUTION,)
    tasks: Sequence[Task] = (Task("default"),)

    # What `None` means in `Rollouts`. They are recorded with the results, and must not depend on the machine.
    default_episodes: int = 50
    default_execute: int = 4
    default_max_batch: int = 16
    #: Seconds. This one may depend on the machine.
    default_timeout: float = 120.0

    #: The most environments that one process may hold at a time, or None for any number.
    envs_per_worker: int | None = None

    @abstractmethod
    def make_env(self) -> Environment:
        """Build one simulator that can play any of the tasks under any of the conditions."""

    def split_size(self, split: str) -> int | None:
        """How many scenes each task has in ``split``, or None where they are drawn without end."""
        return None

    def default_workers(self, cores: int) -> int:
        """How many worker processes to start where ``cores`` are free. A heavy suite also minds the memory."""
        return min(cores, 16)

    def worker_environment(self, worker: int) -> dict[str, str]:
        """Environment variables for the process with this number, such as its GL back end."""
        return {}

    def protocol(self) -> dict[str, Any]:
        """The suite's own settings that change results, as JSON values. They are recorded with each episode."""
        return {}
