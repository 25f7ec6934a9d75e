"""A policy that runs on a server which speaks openpi's protocol."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval._arguments import InputError, check_choice, check_count
from lightning_vla_eval.policy.requests import PRESETS, Row, rows_of


class RemotePolicy:
    """A :class:`Policy` behind one or more of openpi's WebSocket servers. It needs the ``remote`` extra.

    It connects at its first call. A server that dies, stalls or sends anything but a chunk of actions raises a
    ``ConnectionError``, and the next call connects anew. Close it, or use it in a ``with`` block.

    Args:
        url: ``ws://HOST:PORT`` or ``wss://...``; or a list of them that serve the same weights and share the requests.
        inputs: makes the request from one observation, in which tensors are NumPy arrays and images are ``(H, W, 3)``
            uint8. ``"plain"`` only renames ``task`` to ``prompt``, and ``"openpi_libero"`` gives what openpi's LIBERO
            models read.
        api_key: sent as ``Authorization: Api-Key ...``, and never stored or shown.
        in_flight: how many requests each server has at a time, each on a connection of its own.
        timeout: the seconds to wait for a connection, and for each answer.

    Example:
        >>> with RemotePolicy("ws://HOST:8000", inputs="openpi_libero") as policy:  # doctest: +SKIP
        ...     episodes = run_rollouts(policy, Rollouts(Libero("libero_object"), conditions=[]))
    """

    history = 1
    #: A server draws noise of its own, so the same observation need not get the same answer.
    repeats = False

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        inputs: str | Callable[[Row], Row] = "plain",
        api_key: str | None = None,
        in_flight: int = 4,
        timeout: float = 120.0,
    ) -> None:
        if not (find_spec("websockets") and find_spec("msgpack")):
            raise InputError(
                'A served policy needs the `remote` extra: pip install ".[remote]" in a checkout of lightning-vla-eval.'
            )
        self._urls = [url] if isinstance(url, str) else list(url)
        if not self._urls or not all(map(_is_address, self._urls)):
            # Not quoted, as it may hold a password.
            raise InputError("A server's address must be ws://HOST:PORT or wss://HOST:PORT, with no user or password.")
        if not callable(inputs):
            check_choice("inputs", inputs, PRESETS)
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise InputError("The API key must be printable ASCII, with no spaces or line breaks.")
        check_count("in_flight", in_flight)
        if not 0 < timeout < math.inf:
            raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        self._inputs = inputs if callable(inputs) else PRESETS[inputs]
        # In a closure, so that nothing which lists an object's attributes finds it.
        self._get_key, self._in_flight, self._timeout = lambda: api_key, in_flight, timeout
        self._connections: list[Any] = []
        self._chunk_shape: tuple[int, ...] | None = None

    def __enter__(self) -> "RemotePolicy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Hang up on the servers."""
        while self._connections:
            self._connections.pop().close()
        self._chunk_shape = None

    def metadata(self) -> dict[Any, Any]:
        """What the first server says of itself. It connects to all of them."""
        self._connect()
        return self._connections[0].metadata

    def encode(self, observation: Any) -> list[bytes]:
        """Each row's request, as it is sent."""
        from lightning_vla_eval.policy.wire import pack

        return [pack(self._inputs(row)) for row in rows_of(observation)]

    def sample_chunks(self, context: list[bytes], num_samples: int, noise: Tensor | None = None) -> Tensor:
        """Draw ``(B, S, H, A)`` chunks. The protocol has no batches, so each is one request."""
        self._connect()
        idle: SimpleQueue[Any] = SimpleQueue()
        for connection in self._connections:
            idle.put(connection)

        def ask(request: bytes) -> tuple[Any, np.ndarray]:
            connection = idle.get()
            try:
                return connection, connection.ask(request)
            finally:
                idle.put(connection)

        with ThreadPoolExecutor(len(self._connections)) as threads:
            try:
                answers = [threads.submit(ask, request) for request in context for _ in range(num_samples)]
                for answer in as_completed(answers):
                    self._check_shape(*answer.result())
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for connection in self._connections:
                    connection.cut()  # which ends the requests under way
                self.close()
                raise
        chunks = np.stack([answer.result()[1] for answer in answers])
        return torch.from_numpy(chunks).unflatten(0, (len(context), num_samples))

    def _connect(self) -> None:
        from lightning_vla_eval.policy.connection import Connection

        if self._connections:
            return
        try:
            # The servers take turns, so that a small batch is shared too.
            for url in self._urls * self._in_flight:
                self._connections.append(Connection(url, self._get_key(), self._timeout))
        except BaseException:
            self.close()
            raise
        first, *others = self._connections[: len(self._urls)]
        if unlike := next((each for each in others if each.metadata != first.metadata), None):
            warnings.warn(
                f"The servers at {first.name} and {unlike.name} send different metadata. Their answers are pooled as "
                "one policy's, so check that they hold the same weights.",
                stacklevel=3,
            )

    def _check_shape(self, connection: Any, chunk: np.ndarray) -> None:
        self._chunk_shape = self._chunk_shape or chunk.shape
        if chunk.shape != self._chunk_shape:
            raise connection.fault(f"sent actions of shape {chunk.shape}, after others of shape {self._chunk_shape}")


def _is_address(url: object) -> bool:
    with suppress(ValueError):
        parts = urlsplit(str(url))
        return parts.scheme in ("ws", "wss") and bool(parts.hostname) and parts.port != 0 and "@" not in parts.netloc
    return False
