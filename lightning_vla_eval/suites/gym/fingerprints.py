"""The fingerprint of a Gymnasium env's start, and what it must cover to tell that env's scenes apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_vla_eval.sim import Observation, fingerprint
from lightning_vla_eval.sim.suite import IMAGE_MARK, IMAGE_PREFIX

# Where a reset may put a goal or another object. Cameras and lights are left out: their conditions keep the scene.
_OF_THE_DATA = ("qvel", "mocap_pos", "mocap_quat")
_OF_THE_MODEL = (
    *("body_pos", "body_quat", "body_mass", "site_pos", "site_rgba"),
    *("geom_pos", "geom_quat", "geom_size", "geom_rgba", "geom_friction"),
)


@dataclass(frozen=True)
class Coverage:
    """What a fingerprint covers besides the observed vectors and ``qpos``.

    Attributes:
        model: MuJoCo's velocities, its mocap bodies, and the model's poses, sizes, colours and dynamics.
        images: the first frames.
        seed: the episode's seed, in the place of frames that differ in every scene.
    """

    model: bool = False
    images: bool = False
    seed: bool = False

    def fingerprint(self, seed: int, seen: Observation, data: Any, observe: Callable[[], Observation]) -> str:
        """The fingerprint of a start. ``data`` is its ``MjData`` or None, and ``observe`` draws its frames."""
        states = [value for key, value in seen.items() if not key.startswith(IMAGE_PREFIX)]
        if data is not None:
            states.append(data.qpos)
        if data is not None and self.model:
            states += [getattr(data, name) for name in _OF_THE_DATA]
            states += [getattr(data.model, name) for name in _OF_THE_MODEL]
        found = fingerprint(np.empty(0), *states, *[np.array(seed)] * self.seed)
        return found + IMAGE_MARK + fingerprint(*observe().values()) if self.images else found


def choose_coverage(sample: Callable[[Sequence[Coverage]], list[list[str]]]) -> Coverage:
    """The least coverage that tells apart all the scenes that differ, out of a few.

    The least, as frames need not be the same on another machine, and stored results are matched by fingerprint.

    Args:
        sample: for each of these coverages, the fingerprints of the same few scenes.
    """
    plain, with_model = sample([Coverage(), Coverage(model=True)])
    if len(set(plain)) == len(plain):
        return Coverage()
    model, without_images = len(set(with_model)) > len(set(plain)), len(set(with_model))
    if without_images == len(plain):
        return Coverage(model)
    with_images = len(set(sample([Coverage(model, images=True)])[0]))
    if with_images == len(plain):
        return Coverage(model, seed=True)
    return Coverage(model, images=with_images > without_images)
