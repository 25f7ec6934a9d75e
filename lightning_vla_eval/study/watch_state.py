"""``watch.json``: what a watcher has done, so that a new one goes on from there."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records.files import WATCH_FILE, replacing
from lightning_vla_eval.records.types import new_run_id

FORMAT_VERSION = 1
BEST_NAME = "best.ckpt"


@dataclass
class WatchState:
    """What a watcher has done. The default is one that has done nothing.

    Attributes:
        run: the id in the records, for checkpoints that hold none.
        settings: what must stay the same for two scores to be compared.
        best: the best checkpoint's ``step``, ``monitor``, ``value``, ``copy`` and ``origin``, seen from this folder.
        handled: the names of the queue's copies that are done with.
        weights: for each run and step that has been scored, a digest of its weights.
    """

    run: str = field(default_factory=new_run_id)
    settings: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    handled: list[str] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "WatchState":
        path = folder / WATCH_FILE
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) != FORMAT_VERSION:
                raise InputError(f"expected format version {FORMAT_VERSION}, got {version}")
            return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be read ({error}). Give another --output to start anew.") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / WATCH_FILE) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode())

    def offer(self, value: float, mode: str, **details: Any) -> bool:
        """Make this the best if it is. A tie keeps the earlier one, as ``ModelCheckpoint`` does."""
        sign = 1 if mode == "max" else -1
        if not math.isfinite(value) or (self.best and sign * value <= sign * self.best["value"]):
            return False
        self.best = {"value": value, **details}
        return True
