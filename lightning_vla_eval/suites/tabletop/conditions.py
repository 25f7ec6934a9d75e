"""The reference set-up, and the ten changes to it."""

from dataclasses import dataclass
from typing import Literal

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim import Condition

Colour = tuple[int, int, int]

# Larger bodies could overlap at the start.
_RANGES = {
    "puck_radius": (0.005, 0.05),
    "pusher_radius": (0.005, 0.05),
    "pusher_speed": (0.0, 2.0),
    "camera_turn": (-180.0, 180.0),
    "camera_jitter": (0.0, 1.0),
}


@dataclass(frozen=True)
class TabletopCondition(Condition):
    """The defaults are the reference. Lengths are in metres, speeds in m/s and angles in degrees.

    Attributes:
        camera_jitter: the standard deviation of a further shift in x and in y, drawn again at every control step.
    """

    wording: Literal["training", "paraphrase", "synonym"] = "training"
    unseen_pair: bool = False
    puck_radius: float = 0.03
    puck_colours: tuple[Colour, ...] = ((220, 40, 40), (40, 180, 60), (40, 80, 220))
    placement: Literal["spread", "rim", "crowded"] = "spread"
    camera_shift: tuple[float, float] = (0.0, 0.0)
    camera_turn: float = 0.0
    pusher_radius: float = 0.015
    pusher_speed: float = 0.20
    camera_jitter: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (least, most) in _RANGES.items():
            if not least <= getattr(self, name) <= most:
                raise InputError(f"{name} must lie between {least} and {most}, got {getattr(self, name)!r}.")


CONDITIONS = (
    TabletopCondition("in_distribution", "none"),
    TabletopCondition("paraphrase", "language", wording="paraphrase"),
    TabletopCondition("synonym", "language", wording="synonym"),
    TabletopCondition("composition", "language", unseen_pair=True),
    TabletopCondition("larger_pucks", "object", puck_radius=0.036),
    # Orange-red, teal and violet.
    TabletopCondition("recoloured", "object", puck_colours=((235, 100, 30), (30, 165, 140), (125, 65, 220))),
    TabletopCondition("near_the_rim", "spatial", placement="rim"),
    TabletopCondition("crowded", "initial state", placement="crowded"),
    TabletopCondition("camera_shifted", "camera", camera_shift=(0.015, -0.01), camera_turn=3.0),
    TabletopCondition("larger_pusher", "embodiment", pusher_radius=0.025),
    TabletopCondition("slower_pusher", "embodiment", pusher_speed=0.15),
)
