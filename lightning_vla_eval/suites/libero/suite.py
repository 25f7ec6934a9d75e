"""LIBERO as a suite."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import metadata
from numbers import Integral
from typing import Any

from loky import cpu_count

from lightning_vla_eval._arguments import InputError, check_choice, check_count
from lightning_vla_eval.sim import Environment, Suite
from lightning_vla_eval.suites.gl import choose_display, worker_variables
from lightning_vla_eval.suites.libero.conditions import CAMERAS, CONDITIONS
from lightning_vla_eval.suites.libero.install import check_installation
from lightning_vla_eval.suites.libero.memory import free_bytes
from lightning_vla_eval.suites.libero.protocols import ORIENTATIONS, PRESETS, SUITES
from lightning_vla_eval.suites.libero.tasks import INIT_STATES, TASKS_PER_SUITE, LiberoTask, suite_tasks

#: A worker's peak with one task loaded, and what each further task adds: with software GL, and without cameras.
_BYTES_WITH_CAMERAS, _BYTES_WITHOUT = (2.0e9, 0.8e9), (0.5e9, 0.02e9)
#: The share of the free memory that workers may take: the training run has yet to reach its own peak.
_MEMORY_SHARE = 0.6
_LARGEST_IMAGE = 2048


class Libero(Suite):
    """The LIBERO benchmark: 40 manipulation tasks for a Franka Panda, under 11 conditions.

    It needs the ``libero`` extra and a GL backend. docs/libero.md has the details.

    Observations are ``observation.images.image`` (the scene), ``observation.images.image2`` (the wrist),
    ``observation.state`` and ``task``. The state has 8 values: the hand's position in metres, its rotation as an
    axis-angle vector in radians, and the two fingers' positions. An action, at 20 Hz, is ``OSC_POSE``'s 7 values in
    [-1, 1]: three of translation, three of rotation, and the gripper's, which opens at -1.

    Args:
        suites: one of ``libero_spatial``, ``libero_object``, ``libero_goal`` and ``libero_10``, a list, or ``"all"``.
        tasks: the numbers, from 0 to 9, of the tasks to play in each suite; by default all.
        image_size: in pixels; by default the preset's.
        preset: whose protocol to follow: ``"openpi"``, ``"openvla"``, ``"lerobot"`` or ``"upstream"``.
        orientation: ``"rotated"`` (by 180 degrees, as in the datasets of openpi, OpenVLA and LeRobot), ``"raw"`` (as
            in LIBERO's HDF5 files) or ``"upright"``; by default the preset's.
        cameras: the ones to render. Leaving out one that the policy ignores saves time.
        loaded_tasks: how many tasks a worker keeps loaded, and so may play at a time. With cameras it is 1 by
            default, as each takes up to 0.8 GB. Without, it is all of them.
        true_state: also give ``observation.environment_state``, for the demonstrator or an oracle.

    Example:
        >>> suite = Libero("libero_object", tasks=[0, 1], image_size=128)  # doctest: +SKIP
        >>> [task.name for task in suite.tasks]  # doctest: +SKIP
        ['libero_object_0', 'libero_object_1']
    """

    default_timeout = 300.0
    tasks: Sequence[LiberoTask]

    def __init__(
        self,
        suites: str | Sequence[str] = "libero_object",
        tasks: Sequence[int] | None = None,
        image_size: int | None = None,
        *,
        preset: str = "openpi",
        orientation: str | None = None,
        cameras: Sequence[str] = tuple(CAMERAS),
        loaded_tasks: int | None = None,
        true_state: bool = False,
    ) -> None:
        names = SUITES if suites == "all" else _chosen("suite", suites, SUITES)
        if not names:
            raise InputError(f"Expected at least one suite of {', '.join(SUITES)}, got none.")
        numbers = _task_numbers(tasks)
        check_choice("preset", preset, PRESETS)
        settings = PRESETS[preset]
        size = settings.image_size if image_size is None else image_size
        check_count("image_size", size)
        if size > _LARGEST_IMAGE:
            raise InputError(f"image_size must be at most {_LARGEST_IMAGE} pixels, got {size}.")
        orientation = settings.orientation if orientation is None else orientation
        check_choice("orientation", orientation, ORIENTATIONS)
        if loaded_tasks is not None:
            check_count("loaded_tasks", loaded_tasks)
        self.cameras = _chosen("camera", cameras, tuple(CAMERAS))
        check_installation()

        self.name = names[0] if len(names) == 1 else "libero"
        self.tasks = [suite_tasks(name)[number] for name in names for number in numbers]
        self.conditions = [condition for condition in CONDITIONS if condition.blocked in (None, *self.cameras)]
        limits = {name: settings.max_steps[name] for name in names}
        self.settings = replace(settings, max_steps=limits, image_size=int(size), orientation=orientation)
        self.default_episodes, self.default_execute = settings.episodes, settings.execute
        self.preset, self.true_state = preset, true_state
        self.loaded_tasks = loaded_tasks or (1 if self.cameras else len(self.tasks))

    def tasks_per_worker(self) -> int | None:
        is_light = not self.cameras and self.loaded_tasks >= len(self.tasks)
        return None if is_light or len(self.tasks) == 1 else self.loaded_tasks

    def make_env(self) -> Environment:
        # Imported here, so that only the processes that simulate load MuJoCo.
        from lightning_vla_eval.suites.libero.environment import LiberoEnvironment

        return LiberoEnvironment(self, choose_display())

    def split_size(self, split: str) -> int | None:
        return INIT_STATES if split == "test" else None

    def default_workers(self, cores: int) -> int:
        # The ranks on a machine share its memory as they share its cores.
        budget = _MEMORY_SHARE * free_bytes() * min(1.0, cores / cpu_count())
        first, further = _BYTES_WITH_CAMERAS if self.cameras else _BYTES_WITHOUT
        each = first + further * (min(self.loaded_tasks, len(self.tasks)) - 1)
        return max(1, min(super().default_workers(cores), int(budget / each)))

    def worker_environment(self, worker: int) -> dict[str, str]:
        return worker_variables()

    def protocol(self) -> dict[str, Any]:
        # The runner records the episodes and the actions that it executed, which may differ from the preset's.
        settings = {name: value for name, value in asdict(self.settings).items() if name not in ("episodes", "execute")}
        return {
            "preset": self.preset,
            **settings,
            "cameras": list(self.cameras),
            "true_state": self.true_state,
            "hf-libero": metadata.version("hf-libero"),
        }


def _chosen(kind: str, given: str | Sequence[str], choices: Sequence[str]) -> list[str]:
    """The given names, checked, and in the order of ``choices``."""
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        check_choice(kind, name, choices)
    return [name for name in choices if name in names]


def _task_numbers(tasks: Sequence[int] | None) -> list[int]:
    if tasks is None:
        return list(range(TASKS_PER_SUITE))
    numbers = [tasks] if isinstance(tasks, Integral | str) else list(tasks)
    if not numbers or any(
        isinstance(n, bool) or not isinstance(n, Integral) or not 0 <= int(n) < TASKS_PER_SUITE for n in numbers
    ):
        raise InputError(f"tasks must be a list of numbers from 0 to {TASKS_PER_SUITE - 1}, got {tasks!r}.")
    return sorted(set(map(int, numbers)))
