"""One WebSocket to a policy server, on which every fault becomes a one-line ``ConnectionError``."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.frames import CloseCode
from websockets.sync.client import connect

from lightning_vla_eval.policy.wire import unpack_actions, unpack_map

T = TypeVar("T")
_MOST_MEGABYTES, _MOST_CHARACTERS, _CLOSING_SECONDS = 16, 300, 1.0
#: At its debug level, the library would log the API key.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


class Connection:
    """An open connection, which carries one request at a time.

    Attributes:
        name: the address without its query, which may hold a token.
        metadata: the map that the server sent first.
    """

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.name, _, query = url.partition("?")
        self._secrets, self._timeout = [each for each in (api_key, query) if each], timeout
        self._is_late, self._first_fault, self._open = False, "", ExitStack()
        parts = urlsplit(url)
        try:
            address = parts.hostname, parts.port or (443 if parts.scheme == "wss" else 80)
            # With a socket of its own the library follows no redirect, so the key goes to this address alone.
            plain = socket.create_connection(address, timeout)
            plain.settimeout(None)
            self._link = self._open.enter_context(
                connect(
                    url,
                    sock=plain,
                    additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
                    compression=None,
                    open_timeout=timeout,
                    ping_interval=None,  # openpi's server answers no ping while it compiles its model
                    max_size=_MOST_MEGABYTES * 2**20,
                    logger=_SILENT,
                )
            )
        except (OSError, ValueError, WebSocketException) as error:
            raise self.fault(f"cannot be reached: {error}") from None
        try:
            self.metadata: dict[Any, Any] = self._exchange(None, unpack_map)
        except BaseException:
            self.close()
            raise

    def ask(self, request: bytes) -> np.ndarray:
        """The ``(H, A)`` actions for one packed observation."""
        if self._first_fault:  # it names the cause, and a later one would only say that the connection is closed
            raise ConnectionError(self._first_fault)
        try:
            return self._exchange(request, unpack_actions)
        except ConnectionError as error:
            self._first_fault = str(error)
            raise

    def close(self) -> None:
        """Say goodbye, and give the server a moment to do the same."""
        with self._deadline(_CLOSING_SECONDS):
            self._open.close()

    def cut(self) -> None:
        """Hang up at once. A thread that is in :meth:`ask` gets an error."""
        with suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def fault(self, what: str) -> ConnectionError:
        """The error for something that this server did, in one printable line without the key or the query."""
        for secret in self._secrets:
            what = what.replace(secret, "***")
        line = "".join(letter if letter.isprintable() else " " for letter in what[:_MOST_CHARACTERS])
        return ConnectionError(f"The policy server at {self.name} {line.rstrip('. ')}.")

    def _exchange(self, request: bytes | None, unpack: Callable[[bytes], T]) -> T:
        try:
            with self._deadline(self._timeout):
                if request is not None:
                    self._link.send(request)
                frame = self._link.recv()
        except (ConnectionClosed, OSError) as error:
            if self._is_late:
                raise self.fault(f"gave no answer within the timeout of {self._timeout:g} s") from None
            if isinstance(error, ConnectionClosed) and error.sent and error.sent.code == CloseCode.MESSAGE_TOO_BIG:
                raise self.fault(f"sent a message of over {_MOST_MEGABYTES} MB") from None
            raise self.fault(f"closed the connection: {error}") from None
        if isinstance(frame, str):  # openpi sends its traceback, which ends with the cause
            raise self.fault("reported an error: " + frame.strip().rpartition("\n")[2])
        try:
            return unpack(frame)
        except ValueError as error:
            raise self.fault(f"sent {error}") from None

    @contextmanager
    def _deadline(self, seconds: float) -> Iterator[None]:
        """Cut the connection after a while. ``send`` has no timeout, and blocks where the server does not read."""

        def expire() -> None:
            self._is_late = True
            self.cut()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
