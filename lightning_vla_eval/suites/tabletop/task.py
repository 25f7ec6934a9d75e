"""What a tabletop episode asks for: its condition, its start positions and goal, and its instruction.

Points are complex numbers x + iy, in metres. This module loads no MuJoCo.
"""

import cmath
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from typing import Literal

import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim import Condition, Scene

Colour = tuple[int, int, int]

PUCKS = ("red", "green", "blue")
ZONES = ("upper", "lower", "left", "right")
ZONE_CENTRES = (0.21j, -0.21j, -0.21 + 0j, 0.21 + 0j)
ZONE_RADIUS = 0.05
TABLE_HALF_WIDTH = 0.36
#: For each puck, the zone that no demonstration pairs it with: red and left, green and upper, blue and right.
UNSEEN_ZONES = (2, 0, 3)
_SPREAD = 0.2
_RIM = 0.26

_TRAINING = (
    "push the {colour} {puck} to the {place} {zone}",
    "move the {colour} {puck} into the {place} {zone}",
    "please slide the {colour} {puck} to the {place} {zone}",
    "get the {colour} {puck} in the {place} {zone} now",
)
# New forms of sentence, from the training words alone.
_PARAPHRASES = (
    "to the {place} {zone} push the {colour} {puck}",
    "the {colour} {puck} into the {place} {zone} please",
    "now move to the {place} {zone} the {colour} {puck} please",
    "{place} {zone} {colour} {puck} slide in",
)
_COLOUR_SYNONYMS = ("crimson", "emerald", "azure")
#: Every word that a demonstration's instruction can hold.
VOCABULARY = tuple(sorted({*re.sub("[{}]", "", " ".join(_TRAINING)).split(), *PUCKS, *ZONES} - {"colour", "place"}))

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
    """A condition of the tabletop. The defaults are the reference.

    Attributes:
        wording: the training sentences, new sentence forms (``"paraphrase"``) or unseen words (``"synonym"``).
        unseen_pair: ask for the zone that no demonstration pairs with the target puck.
        puck_radius, pusher_radius: in metres.
        puck_colours: RGB from 0 to 255, for the pucks called red, green and blue.
        placement: the pucks start ``"spread"`` out, near the ``"rim"``, or ``"crowded"`` round the target.
        camera_shift: in x and y, in metres.
        camera_turn: about the vertical, in degrees.
        pusher_speed: at an action of 1, in m/s.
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


@dataclass(frozen=True)
class Layout:
    """An episode's start positions and goal.

    Attributes:
        target, zone: the goal, as indices into ``PUCKS`` and ``ZONES``.
        template: the index of the instruction's sentence form.
    """

    pucks: tuple[complex, ...]
    pusher: complex
    target: int
    zone: int
    template: int


def draw_layout(scene: Scene, condition: TabletopCondition) -> Layout:
    """The scene's reference layout, with the condition's one change made to it."""
    layout = _reference(scene)
    if condition.unseen_pair:
        layout = replace(layout, zone=UNSEEN_ZONES[layout.target])
    if condition.placement == "rim":
        return _moved_to_rim(layout, scene.rng("rim"))
    if condition.placement == "crowded":
        return _crowded(layout, scene.rng("crowd"))
    return layout


def instruction(wording: str, template: int, puck: int, zone: int) -> str:
    """The sentence for a goal. A synonym keeps the form and renames the puck."""
    form = (_PARAPHRASES if wording == "paraphrase" else _TRAINING)[template]
    colour, noun = (_COLOUR_SYNONYMS[puck], "token") if wording == "synonym" else (PUCKS[puck], "puck")
    return form.format(colour=colour, puck=noun, place=ZONES[zone], zone="zone")


@lru_cache(maxsize=4096)  # every condition, at every evaluation, starts from it
def _reference(scene: Scene) -> Layout:
    """The scene's layout in the reference condition, by rejection sampling."""
    rng = scene.rng()
    target, pick, template = rng.integers((3, 3, len(_TRAINING))).tolist()
    zone = [zone for zone in range(4) if zone != UNSEEN_ZONES[target]][pick]
    while True:
        *pucks, pusher = rng.uniform(-1, 1, 8).view(complex).tolist()
        layout = Layout(tuple(_SPREAD * puck for puck in pucks), 0.25 * pusher, target, zone, template)
        # It must suit the unseen zone too, so that `composition` changes the goal and nothing else.
        if _is_clear(layout, 0.1) and abs(layout.pucks[target] - ZONE_CENTRES[UNSEEN_ZONES[target]]) >= 0.12:
            return layout


def _moved_to_rim(layout: Layout, rng: np.random.Generator) -> Layout:
    """Move each puck outwards, and turn it about the middle no further than it takes to find room."""
    turn = 0.0
    while True:
        bearings = [puck * cmath.exp(1j * rng.uniform(-turn, turn)) for puck in layout.pucks]
        moved = replace(layout, pucks=tuple(way / _reach(way) * rng.uniform(_SPREAD, _RIM) for way in bearings))
        if _is_clear(moved, 0.1):
            return moved
        turn += 0.02


def _crowded(layout: Layout, rng: np.random.Generator) -> Layout:
    """Gather the other two pucks around the target."""
    target = layout.pucks[layout.target]
    while True:
        pucks = [target + cmath.rect(0.065 + 0.095 * far, cmath.tau * way) for far, way in rng.random((3, 2)).tolist()]
        pucks[layout.target] = target
        gaps = [abs(a - b) for a, b in combinations(pucks, 2)]
        moved = replace(layout, pucks=tuple(pucks))
        if min(gaps) < 0.1 and max(gaps) <= 0.16 and max(map(_reach, pucks)) <= _SPREAD and _is_clear(moved, 0.065):
            return moved


def _reach(point: complex) -> float:
    """The half width of the smallest square about the table's middle that holds the point."""
    return max(abs(point.real), abs(point.imag))


def _is_clear(layout: Layout, spacing: float) -> bool:
    """Whether the pucks are ``spacing`` metres apart, and clear of the pusher and the zones."""
    return (
        all(abs(a - b) >= spacing for a, b in combinations(layout.pucks, 2))
        and all(abs(puck - layout.pusher) >= 0.08 for puck in layout.pucks)
        and all(abs(puck - centre) >= 0.07 for puck in layout.pucks for centre in ZONE_CENTRES)
        and abs(layout.pucks[layout.target] - ZONE_CENTRES[layout.zone]) >= 0.12
    )
