"""Seeds and restores the random number generators of Python and NumPy, which simulators and datasets draw from."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def derive_seed(*identity: object) -> int:
    """A 63-bit seed that depends on the text of its arguments alone."""
    digest = hashlib.blake2b("\0".join(map(str, identity)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def seed_globals(seed: int) -> None:
    """Seed the ``random`` and ``numpy.random`` modules."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def isolate_globals() -> Iterator[None]:
    """Restore the RNG state of ``random`` and ``numpy.random`` afterwards: outside a worker, it is the user's."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
