"""openpi's wire format: msgpack, in which a NumPy array is a map of its bytes, type and shape."""

from typing import Any

import msgpack
import numpy as np

from lightning_vla_eval._arguments import InputError

#: NumPy's letters for booleans, integers and floats.
_NUMBERS = "biuf"


def pack(message: Any) -> bytes:
    """One message as the bytes of a frame."""
    return msgpack.packb(message, default=_as_plain)


def unpack_map(frame: bytes) -> dict[Any, Any]:
    """The map in a frame, with its arrays still packed. Anything else is a ``ValueError``."""
    try:
        message = msgpack.unpackb(frame, strict_map_key=False)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ValueError("bytes that are not msgpack") from None
    if not isinstance(message, dict):
        raise ValueError(f"a {type(message).__name__} in place of a map")
    return message


def unpack_actions(frame: bytes) -> np.ndarray:
    """The ``(H, A)`` chunk in an answer. No other array of it is built. Anything else is a ``ValueError``."""
    answer = unpack_map(frame)
    if "actions" not in answer:
        raise ValueError(f"a map without 'actions', whose keys are {list(answer)}")
    packed = answer["actions"]
    try:
        if isinstance(packed, dict):
            # frombuffer refuses objects, for which the bytes would be taken as pointers.
            actions = np.frombuffer(packed[b"data"], packed[b"dtype"]).reshape(packed[b"shape"])
        else:
            actions = np.array(packed)
    except (KeyError, TypeError, ValueError, OverflowError, SyntaxError):
        actions = None
    if actions is None or actions.dtype.kind not in _NUMBERS:
        raise ValueError("actions that are not an array of numbers")
    if actions.ndim != 2 or not actions.size:
        raise ValueError(f"actions of shape {actions.shape} in place of (steps, values)")
    return actions.astype(np.float32)


def _as_plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in _NUMBERS + "SU":
        kind = f"{type(value).__name__} of {value.dtype}" if hasattr(value, "dtype") else type(value).__name__
        raise InputError(f"A request may hold text, numbers and NumPy arrays of them, but it holds a {kind}.")
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
