"""Each held-out example's noise, which follows from its key alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

#: Drawing shows in the time of small models only, and their noise fits in these 16 MB.
_MOST_KEPT_VALUES = 2**22


class ExampleNoise:
    def __init__(self, seed: int) -> None:
        self._seed, self._room = seed, _MOST_KEPT_VALUES
        self._kept: dict[object, tuple[np.ndarray, ...]] = {}

    def draw(self, keys: Sequence[int], draws: int, shape: Sequence[int]) -> list[Tensor]:
        """The samples' noise ``(B, draws, *shape)``; then the velocity loss's ``(B, *shape)``, and its quantile."""
        identity = tuple(keys), draws, tuple(shape)
        if (parts := self._kept.get(identity)) is None:
            generators = [np.random.default_rng([self._seed, key]) for key in keys]
            quantiles = np.array([generator.random(dtype=np.float32) for generator in generators], dtype=np.float32)
            noise = np.stack([generator.standard_normal((draws + 1, *shape), np.float32) for generator in generators])
            parts = noise[:, 1:], noise[:, 0], quantiles
            self._room -= noise.size + quantiles.size
            if self._room >= 0:
                self._kept[identity] = parts
        # Copied, as a model may work in place.
        return [torch.from_numpy(part.copy()) for part in parts]
