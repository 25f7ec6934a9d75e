"""How the projects that report on LIBERO run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10")
#: The steps along the rows and columns of a frame as GL gives it, which is bottom row first.
ORIENTATIONS = {"rotated": (-1, -1), "upright": (-1, 1), "raw": (1, 1)}


def _limits(*steps: int) -> dict[str, int]:
    return dict(zip(SUITES, steps, strict=True))


@dataclass(frozen=True)
class LiberoProtocol:
    """The settings under which a project evaluates on LIBERO. The defaults are openpi's.

    Attributes:
        max_steps: an episode's budget in control steps, by suite.
        settling_steps: steps of no motion before the policy's first, with the gripper's command at ``settling_grip``.
        fixture_seed: the init states leave out where cabinets and stoves stand. With a seed, they stand as in a loop
            that seeds LIBERO once and plays the episodes in order. Without, they follow from the rollouts' seed.
        image_size, orientation: as in ``Libero``.
        episodes, execute: the defaults for ``Rollouts``.
    """

    max_steps: Mapping[str, int] = field(default_factory=lambda: _limits(220, 280, 300, 520))
    settling_steps: int = 10
    settling_grip: float = -1.0
    fixture_seed: int | None = 7
    image_size: int = 256
    orientation: str = "rotated"
    episodes: int = 50
    execute: int = 5


_OPENPI = LiberoProtocol()
PRESETS = {
    "openpi": _OPENPI,
    "openvla": replace(_OPENPI, fixture_seed=0, execute=1),
    "lerobot": replace(_OPENPI, max_steps=_limits(280, 280, 300, 520), fixture_seed=None, image_size=360),
    "upstream": LiberoProtocol(
        max_steps=_limits(600, 600, 600, 600),
        settling_steps=5,
        settling_grip=0.0,
        fixture_seed=None,
        image_size=128,
        orientation="raw",
        episodes=20,
        execute=1,
    ),
}
