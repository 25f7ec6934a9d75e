"""``lightning-vla-eval doctor``."""

import sys
import time
from collections.abc import Callable
from contextlib import closing
from importlib import metadata
from typing import cast

import numpy as np

from lightning_vla_eval._arguments import check_choice
from lightning_vla_eval.records.types import library_versions
from lightning_vla_eval.sim import IN_DISTRIBUTION, Scene, Suite
from lightning_vla_eval.sim.simulator import ActionSpace, Command, Job, Reply, play_episode
from lightning_vla_eval.sim.worker import ProcessWorker
from lightning_vla_eval.suites import Libero, Tabletop, gl
from lightning_vla_eval.suites.libero import install


def doctor(require: list[str] | None = None) -> None:
    """Say which suites, GL backends and assets work on this machine, and how to mend the rest. It downloads nothing.

    Args:
        require: exit with an error unless these suites work too: libero, gymnasium. The tabletop always must.
    """
    for name in require or ():
        check_choice("suite", name, ("tabletop", "libero", "gymnasium"))
    print(", ".join(f"{name} {version}" for name, version in library_versions().items()))
    works = {"tabletop": _check("tabletop", lambda: _play(Tabletop())), "gymnasium": _check("gymnasium", _gymnasium)}
    for backend in gl.BACKENDS:
        found = gl.probe(backend)
        names = found if isinstance(found, str) else "; ".join(display.renderer for display in found)
        _say(f"GL: {backend}", not isinstance(found, str), names)

    def display() -> str:
        chosen = gl.choose_display()
        settings = " ".join(f"{name}={value}" for name, value in chosen.variables().items())
        return settings + (" (on the CPU, as no GPU answers through EGL)" if chosen.is_software else "")

    renders = _check("GL: workers use", display)
    installed = _check("libero: package", install.check_installation)
    has_assets = installed and _check("libero: assets", install.check_assets)
    works["libero"] = renders and has_assets and _check("libero", lambda: _play(Libero(tasks=[0])))
    if broken := [name for name in dict.fromkeys(("tabletop", *(require or ()))) if not works[name]]:
        sys.exit(f"Required, but not working: {', '.join(broken)}.")


def _check(name: str, trial: Callable[[], object]) -> bool:
    try:
        detail = trial()
    except Exception as error:  # whatever breaks is the finding
        return _say(name, False, str(error))
    return _say(name, True, str(detail))


def _say(name: str, works: bool, detail: str) -> bool:
    print(f"{'ok' if works else 'NO':<3} {name:<16} {detail}", flush=True)
    return works


def _play(suite: Suite) -> str:
    """Take one step in a worker process, as an evaluation takes it."""
    start = time.monotonic()
    with closing(ProcessWorker(suite, suite.default_timeout, number=0)) as worker:

        def handle(command: Command) -> Reply:
            worker.send({0: command})
            return worker.receive()[0]

        steps = (np.zeros((1, len(cast(ActionSpace, worker.action_space).low))) for _ in range(1))
        play_episode(
            handle, Job(Scene(0, "test", suite.tasks[0].name, 0), IN_DISTRIBUTION.name), lambda _: next(steps, None)
        )
    return f"a worker started, observed and stepped in {time.monotonic() - start:.1f} s"


def _gymnasium() -> str:
    for found in metadata.distributions(name="gymnasium"):
        return f"version {found.version} is installed"
    raise ImportError("Not installed. For environments of your own: pip install gymnasium")
