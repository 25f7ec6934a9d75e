"""``watch.json``: what a watcher has done, so that a new one goes on from there."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning_vla_eval.sim.files import replacing

FORMAT_VERSION = 1
FILE_NAME = "watch.json"


@dataclass
class Ledger:
    """The default is a watcher that has done nothing.

    Attributes:
        run: the id in the records.
        settings: what must stay the same for two scores to be compared.
        best: the ``step``, ``value`` and ``copy`` of the best checkpoint.
        handled: the names of the inbox's copies that are done with.
        weights: for each step that has been scored, a digest of its weights.
    """

    run: str | None = None
    settings: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    handled: list[str] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        path = folder / FILE_NAME
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"expected format version {FORMAT_VERSION}, got {version}")
            return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} cannot be read ({error}). Give another --output to start anew.") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode())

    def offer(self, step: int, value: float, copy: str, mode: str) -> bool:
        """Make this the best if it is. A tie keeps the earlier one, as ``ModelCheckpoint`` does."""
        sign = 1 if mode == "max" else -1
        if not math.isfinite(value) or (self.best and sign * value <= sign * self.best["value"]):
            return False
        self.best = {"step": step, "value": value, "copy": copy}
        return True
