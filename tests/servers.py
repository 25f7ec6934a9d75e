"""Policy servers on loopback. They pack and unpack for themselves, so that our wire format is not its own judge."""

import logging
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve


def packed(array, **changes):
    fields = {"__ndarray__": True, "data": array.tobytes(), "dtype": array.dtype.str, "shape": array.shape} | changes
    return {key.encode(): value for key, value in fields.items()}


def actions(array, **changes):
    return msgpack.packb({"actions": packed(np.asarray(array), **changes), "server_timing": {"infer_ms": 1.0}})


def _unpacked(fields):
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"]) if b"data" in fields else fields


def decode(frame):
    return msgpack.unpackb(frame, object_hook=_unpacked)


class Die(Exception):
    """Raised by an answer, to drop the connection as a killed server does."""


def _cut(link):
    with suppress(OSError):
        link.socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def serving(answer, metadata=None, decode=decode, **options):
    """A server that sends ``answer(request)``, or nothing where that is None."""
    seen = SimpleNamespace(requests=[], keys=set())
    links = []

    def handle(link):
        links.append(link)
        seen.keys.add(link.request.headers.get("Authorization"))
        try:
            link.send(metadata if isinstance(metadata, bytes | str) else msgpack.packb(metadata or {}))
            for frame in link:
                seen.requests.append(request := decode(frame))
                if (reply := answer(request)) is not None:
                    link.send(reply)
        except (Die, ConnectionClosed):
            _cut(link)

    with serve(handle, "127.0.0.1", 0, max_size=None, logger=logging.Logger("server", 100), **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        seen.url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        try:
            yield seen
        finally:
            for link in links:  # one may still be sending to a client that has stopped reading
                _cut(link)
