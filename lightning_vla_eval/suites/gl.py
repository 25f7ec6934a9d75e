"""Chooses a GL backend and device, by trying each in a process of its own: a broken driver may abort."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

BACKENDS = ("cgl",) if sys.platform == "darwin" else ("egl", "osmesa")
HOW_TO_INSTALL = (
    "For a GPU, install its driver's EGL library and libegl1 (in a container, set NVIDIA_DRIVER_CAPABILITIES=all). "
    "To render on the CPU, install OSMesa: `apt-get install libosmesa6`, or `dnf install mesa-libOSMesa`."
)
_SOFTWARE = ("llvmpipe", "softpipe", "swrast", "software")
_PROBE_SECONDS = 120
_CHOSEN = "LIGHTNING_VLA_EVAL_DISPLAY"


@dataclass(frozen=True)
class Display:
    """A GL backend and device that can render.

    Attributes:
        backend: a value of ``MUJOCO_GL``, such as ``"egl"``.
        renderer: the name that GL gives for it, such as ``"llvmpipe"``.
        device: EGL's number for it.
        cuda: CUDA's number for it, where it is a GPU that this process may use.
    """

    backend: str
    renderer: str
    device: int | None = None
    cuda: int | None = None

    @property
    def is_software(self) -> bool:
        """Whether it renders on the CPU."""
        return any(name in self.renderer.lower() for name in _SOFTWARE)

    def variables(self) -> dict[str, str]:
        """The environment variables that make MuJoCo render on this display."""
        variables = {"MUJOCO_GL": self.backend}
        if self.backend != "cgl":
            variables["PYOPENGL_PLATFORM"] = self.backend
        if self.device is not None:
            variables["MUJOCO_EGL_DEVICE_ID"] = str(self.device)
        # The cores are shared out by process, so Mesa's threads would only fight the other workers.
        return variables | ({"LP_NUM_THREADS": "0"} if self.is_software else {})


@cache
def probe(backend: str) -> list[Display] | str:
    """The backend's working displays, or why it has none."""
    ignored = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "MUJOCO_EGL_DEVICE_ID")
    variables = {name: value for name, value in os.environ.items() if name not in ignored}
    command = [sys.executable, str(Path(__file__).with_name("gl_probe.py")), backend]
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_SECONDS} s"
    found = [Display(**json.loads(line)) for line in done.stdout.splitlines() if line.startswith("{")]
    return found or (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]


def choose_display() -> Display:
    """The display that this rank's simulators render on. ``MUJOCO_GL`` and ``MUJOCO_EGL_DEVICE_ID`` overrule it.

    Raises:
        RuntimeError: where no display works. The message says what to install.
    """
    if _CHOSEN in os.environ:
        return Display(**json.loads(os.environ[_CHOSEN]))
    wish = os.environ.get("MUJOCO_GL", "").strip().lower()
    outcomes = {backend: probe(backend) for backend in ([wish] if wish in BACKENDS else BACKENDS)}
    displays = [display for found in outcomes.values() if not isinstance(found, str) for display in found]
    if not displays:
        reasons = "; ".join(f"{backend}: {reason}" for backend, reason in outcomes.items())
        unset = f" MUJOCO_GL={wish} rules out the other backends." if wish in BACKENDS else ""
        raise RuntimeError(f"Nothing can render here ({reasons}).{unset} {HOW_TO_INSTALL}")
    device = os.environ.get("MUJOCO_EGL_DEVICE_ID")
    if device and (numbers := [str(display.device) for display in displays if display.backend == "egl"]):
        if device not in numbers:
            raise RuntimeError(f"MUJOCO_EGL_DEVICE_ID is {device}, but the EGL devices that work are {numbers}.")
        displays = [display for display in displays if str(display.device) == device]
    return best_display(displays, int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0))


def worker_variables() -> dict[str, str]:
    """Environment variables that pass the chosen display to a worker, so that it need not probe the devices again."""
    display = choose_display()
    return display.variables() | {_CHOSEN: json.dumps(asdict(display))}


def variables_if_available() -> dict[str, str]:
    """Environment variables for the chosen display, or none where no display works: an env may draw nothing."""
    try:
        return choose_display().variables() if is_headless() else {}
    except RuntimeError:
        return {}


def is_headless() -> bool:
    """Whether ``MUJOCO_GL`` is unset or names an offscreen backend, and not a window or no GL at all."""
    return os.environ.get("MUJOCO_GL", "").strip().lower() in ("", *BACKENDS)


def best_display(displays: Sequence[Display], local_rank: int) -> Display:
    """The rank's own GPU; else any GPU, shared out by rank; else the CPU, by OSMesa where there is a choice."""
    visible = sorted((display for display in displays if display.cuda is not None), key=lambda found: found.cuda or 0)
    if gpus := visible or [display for display in displays if not display.is_software]:
        return gpus[local_rank % len(gpus)]
    return min(displays, key=lambda display: display.backend != "osmesa")


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for a while, as MuJoCo and LIBERO read them when they load. None unsets one."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)
