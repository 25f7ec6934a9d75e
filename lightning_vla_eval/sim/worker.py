"""Workers hold simulators and answer requests in order: in a process of their own, or in this one."""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe, current_process
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Protocol

import cloudpickle
from loky.backend.process import LokyProcess

from lightning_vla_eval.sim.simulator import ActionSpace, Command, Reply, Simulator
from lightning_vla_eval.sim.suite import Suite

#: Commands by the number of the worker's simulator.
Request = dict[int, Command]

START_SECONDS = 600.0
_EXIT_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
# The cores are shared out by process, so a thread pool in each would only fight the others.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class SimulatorError(RuntimeError):
    """A simulator raised, died or hung. The message holds its own traceback where there is one."""


class Worker(Protocol):
    """Holds several simulators, and answers requests in the order they were sent."""

    #: Known once the first simulator is built. Each further one is built when it is first asked for.
    action_space: ActionSpace | None
    #: Whether any command has succeeded.
    has_played: bool

    def send(self, request: Request) -> None:
        """Queue a request without waiting for it."""

    def receive(self) -> list[Reply]:
        """The replies to the oldest request. After a ``SimulatorError`` the worker is fit only to be closed."""

    def is_alive(self) -> bool: ...

    def close(self, wait: bool = True) -> None:
        """End the worker: after it has closed its environments, or without ``wait`` at once."""


class LocalWorker:
    """Simulates in this process, where a debugger reaches. It cannot survive an abort or a hang."""

    def __init__(self, suite: Suite) -> None:
        self.action_space: ActionSpace | None = None
        self.has_played = False
        self._simulators: dict[int, Simulator] = defaultdict(partial(Simulator, suite))
        self._requests: deque[Request] = deque()

    def send(self, request: Request) -> None:
        self._requests.append(request)

    def receive(self) -> list[Reply]:
        try:
            if self.action_space is None:
                self.action_space = self._simulators[0].action_space
            replies = []
            for env, command in self._requests.popleft().items():
                replies.append(self._simulators[env].handle(command))
                self.has_played = True
            return replies
        except Exception as error:
            raise SimulatorError(traceback.format_exc()) from error

    def is_alive(self) -> bool:
        return True

    def close(self, wait: bool = True) -> None:
        while self._simulators:
            with suppress(Exception):  # a broken simulator may not close either
                self._simulators.popitem()[1].close()


class ProcessWorker:
    """Simulates in a fresh interpreter, which inherits no GL context and does not run the user's script again."""

    def __init__(self, suite: Suite, timeout: float, number: int) -> None:
        self.action_space: ActionSpace | None = None
        self.has_played = False
        self._timeout = timeout
        try:
            pickled = cloudpickle.dumps(suite)
        except Exception as error:
            raise TypeError(
                f"{type(suite).__name__} cannot be pickled for a worker process ({error}). "
                "Build simulators in make_env(), or pass workers=0."
            ) from error
        self._connection, far_end = Pipe()
        self._process = LokyProcess(
            target=serve,
            args=(far_end, pickled, timeout, os.getpid()),
            env=_ONE_THREAD | suite.worker_environment(number),
            daemon=True,
        )
        with far_end:
            self._process.start()

    def send(self, request: Request) -> None:
        with suppress(OSError):  # receive() reports a dead worker
            self._connection.send(request)

    def receive(self) -> list[Reply]:
        while True:
            match message := self._next_message():
                case ActionSpace():
                    self.action_space = message
                case Alive():
                    self.has_played = True
                case Crashed(report):
                    raise SimulatorError(report)
                case _:
                    return message

    def _next_message(self) -> Any:
        patience = self._timeout if self.action_space else max(self._timeout, START_SECONDS)
        try:
            if self._connection.poll(patience):
                return self._connection.recv()
        except (EOFError, OSError):
            self._process.join(_EXIT_SECONDS)
            raise SimulatorError(f"The simulator's process died with exit code {self._process.exitcode}.") from None
        raise SimulatorError(f"The simulator was silent for {patience:g} s. If it is only slow, raise `timeout`.")

    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def close(self, wait: bool = True) -> None:
        if wait and self.action_space:
            with suppress(OSError):
                self._connection.send(None)
            self._process.join(_EXIT_SECONDS)
        if self._process.is_alive():
            os.kill(self._process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._process.join()
        self._connection.close()


class Alive:
    """Sent between simulator calls, so that a long request is not taken for a hang."""


@dataclass
class Crashed:
    """Sent when a simulator has raised, with its traceback."""

    report: str


def serve(connection: Connection, pickled_suite: bytes, timeout: float, parent: int) -> None:
    """The main function of a worker process: answer requests until ``None`` comes."""
    _tie_to(parent)
    current_process().daemon = False  # a simulator may start processes of its own
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    try:
        simulators: dict[int, Simulator] = defaultdict(partial(Simulator, pickle.loads(pickled_suite)))
        connection.send(simulators[0].action_space)
        last_alive = float("-inf")
        while (request := requests.get()) is not None:
            replies = []
            for env, command in request.items():
                replies.append(simulators[env].handle(command))
                if time.monotonic() - last_alive > timeout / 10:
                    connection.send(Alive())
                    last_alive = time.monotonic()
            connection.send(replies)
        for simulator in simulators.values():
            simulator.close()
    except Exception:
        connection.send(Crashed(traceback.format_exc()))


def _tie_to(parent: int) -> None:
    """Leave Ctrl-C to the parent, and die with it even while stuck in native code."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


def _listen(connection: Connection, requests: SimpleQueue[Any]) -> None:
    """Always read: were both ends to block on a large write, neither would go on."""
    try:
        while True:
            requests.put(connection.recv())
    finally:
        os._exit(1)  # the parent is gone
