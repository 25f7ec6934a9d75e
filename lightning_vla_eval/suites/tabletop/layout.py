"""Where things start, and what the goal is. Points are complex numbers x + iy, in metres."""

import cmath
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from lightning_vla_eval.sim import Scene
from lightning_vla_eval.suites.tabletop.conditions import TabletopCondition
from lightning_vla_eval.suites.tabletop.language import TEMPLATES

ZONE_CENTRES = (0.21j, -0.21j, -0.21 + 0j, 0.21 + 0j)
ZONE_RADIUS = 0.05
TABLE_HALF_WIDTH = 0.36
#: For each puck, the zone that no demonstration pairs it with: red and left, green and upper, blue and right.
UNSEEN_ZONES = (2, 0, 3)

_SPREAD = 0.2
_RIM = 0.26


@dataclass(frozen=True)
class Layout:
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


@lru_cache(maxsize=4096)  # every condition, at every evaluation, starts from it
def _reference(scene: Scene) -> Layout:
    rng = scene.rng()
    target, pick, template = rng.integers((3, 3, TEMPLATES)).tolist()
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
    return max(abs(point.real), abs(point.imag))


def _is_clear(layout: Layout, spacing: float) -> bool:
    return (
        all(abs(a - b) >= spacing for a, b in combinations(layout.pucks, 2))
        and all(abs(puck - layout.pusher) >= 0.08 for puck in layout.pucks)
        and all(abs(puck - centre) >= 0.07 for puck in layout.pucks for centre in ZONE_CENTRES)
        and abs(layout.pucks[layout.target] - ZONE_CENTRES[layout.zone]) >= 0.12
    )
