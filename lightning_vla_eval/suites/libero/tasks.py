"""LIBERO's tasks and init states, read from its files: its own reader imports torch and runs any pickle."""

import codecs
import pickle
import re
import runpy
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lightning_vla_eval.sim import Task
from lightning_vla_eval.suites.libero.install import package_folder

TASKS_PER_SUITE = 10
INIT_STATES = 50


@dataclass(frozen=True)
class LiberoTask(Task):
    """One of LIBERO's tasks.

    Attributes:
        name: the suite's name and the task's number, as in ``libero_goal_3``.
        title: LIBERO's own name for it, which its files bear.
    """

    suite: str = ""
    title: str = ""

    @property
    def instruction(self) -> str:
        """LIBERO's ``task.language``, which the datasets hold. The task file's own sentence often differs."""
        return re.sub(r"^[A-Z_]+SCENE\d+_", "", self.title).replace("_", " ")

    @property
    def bddl_file(self) -> Path:
        """The task file, which defines the objects, their start regions and the goals."""
        return package_folder() / "bddl_files" / self.suite / f"{self.title}.bddl"

    def init_states(self) -> np.ndarray:
        """The official start states, each the time, ``qpos`` and ``qvel``."""
        return read_array(package_folder() / "init_files" / self.suite / f"{self.title}.pruned_init")


@cache
def suite_tasks(suite: str) -> tuple[LiberoTask, ...]:
    """The ten tasks of one suite, in LIBERO's order."""
    titles = runpy.run_path(str(package_folder() / "benchmark" / "libero_suite_task_map.py"))["libero_task_map"]
    return tuple(LiberoTask(f"{suite}_{index}", suite, title) for index, title in enumerate(titles[suite]))


def read_array(path: Path) -> np.ndarray:
    """A NumPy array that ``torch.save`` wrote. Like ``weights_only=True``, it refuses a file that holds more."""
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as file:
            return np.asarray(_ArrayUnpickler(file).load())


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        rebuild = np.empty(0).__reduce__()[0]
        allowed = {"_reconstruct": rebuild, "ndarray": np.ndarray, "dtype": np.dtype, "encode": codecs.encode}
        if module.partition(".")[0] not in ("numpy", "_codecs") or name not in allowed:
            raise pickle.UnpicklingError(f"Expected init states to be a plain array, but they name {module}.{name}.")
        return allowed[name]
