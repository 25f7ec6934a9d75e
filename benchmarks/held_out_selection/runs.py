"""The 36 training runs. Their division into two halves was fixed before any of them was trained."""

import argparse
from pathlib import Path
from typing import NamedTuple

HALVES = ("development", "test")
CHECKPOINTS = 10
HEADS = ("flow", "diffusion", "tokens", "regression")
#: The demonstrations and the schedule. With few demonstrations a run overfits.
RECIPES = (("many", "cosine"), ("few", "constant"), ("many", "diverging"), ("few", "cosine"))
META_WORLD_TASKS = {
    "development": ("push", "peg-insert-side", "coffee-push", "hammer"),
    "test": ("pick-place", "sweep-into", "assembly", "door-open"),
}


class Run(NamedTuple):
    half: str
    world: str
    head: str
    demonstrations: str
    schedule: str
    seed: int

    @property
    def name(self) -> str:
        return "_".join(map(str, self[1:]))


def _runs() -> list[Run]:
    """In each half, each world meets each head and each recipe once, and the halves pair them differently."""
    runs: list[Run] = []
    for shift, half in enumerate(HALVES):
        for place, world in enumerate(("tabletop-state", "tabletop-pixels", "pusht", "metaworld")):
            for index, head in enumerate(HEADS):
                name = f"metaworld-{META_WORLD_TASKS[half][index]}" if world == "metaworld" else world
                runs.append(Run(half, name, head, *RECIPES[(index + place + shift) % 4], len(runs)))
        for head in HEADS[:2]:
            runs.append(Run(half, "obstacle", head, "many", "averaging", len(runs)))
    return runs


RUNS = _runs()
#: Each checkpoint's outcomes and scores, which score.py stores and regret.py reads.
RESULTS = Path(__file__).with_name("results.npz")


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pusht", type=Path, help="the PushT demonstrations, as docs/pusht.md describes them")
    parser.add_argument("--output", type=Path, default=Path("runs/held_out_selection"))
    parser.add_argument("--only", default="", help="only the runs whose half or name holds this text")
    return parser.parse_args()
