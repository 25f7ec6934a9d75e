"""Turns overlapping chunks into one action for each control step, under latency and temporal ensembling."""

from collections import deque

import numpy as np


class ChunkExecutor:
    """Executes one episode's chunks. All is counted in control steps, so it repeats exactly.

    The first chunk takes effect at once, since the episode has nothing to go on with before it. A chunk that has run
    out repeats its last action, since no action means "wait" on every robot.

    Args:
        latency: the steps from an observation until its chunk takes effect, without the actions that are past by then.
        ensemble: average all chunks that cover a step, with the weights ``exp(-ensemble * i)`` from the oldest on.

    Example:
        >>> executor = ChunkExecutor(latency=1)
        >>> [executor.advance(np.array([start, start + 1, start + 2]), steps=2).tolist() for start in (10, 20)]
        [[10, 11], [12, 21]]
    """

    def __init__(self, latency: int = 0, ensemble: float | None = None) -> None:
        self._latency, self._ensemble, self._step = latency, ensemble, 0
        #: Each chunk, after the step of its observation.
        self._chunks: deque[tuple[int, np.ndarray]] = deque()

    def advance(self, chunk: np.ndarray, steps: int) -> np.ndarray:
        """Take the ``(H, ...)`` chunk of the present observation, and give the actions of the next ``steps`` steps."""
        self._chunks.append((self._step, chunk.copy()))
        self._step += steps
        return np.stack([self._action(step) for step in range(self._step - steps, self._step)])

    def _action(self, step: int) -> np.ndarray:
        arrived = [(start, chunk) for start, chunk in self._chunks if start == 0 or start + self._latency <= step]
        covering = [chunk[step - start] for start, chunk in arrived if step - start < len(chunk)]
        for _ in range(len(arrived) - max(len(covering), 1)):  # the oldest run out first
            self._chunks.popleft()
        if self._ensemble is None or not covering:
            return covering[-1] if covering else arrived[-1][1][-1]
        exponents = -self._ensemble * np.arange(len(covering))
        return np.average(covering, axis=0, weights=np.exp(exponents - exponents.max())).astype(covering[0].dtype)
