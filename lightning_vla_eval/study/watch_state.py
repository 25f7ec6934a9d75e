"""``watch.json``: the progress of the ``watch`` command, so that it resumes after a restart."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records.files import FORMAT_VERSION, WATCH_FILE
from lightning_vla_eval.records.lines import replacing
from lightning_vla_eval.records.runs import new_id

BEST_NAME = "best.ckpt"


@dataclass
class WatchState:
    """The checkpoints that ``watch`` has scored, and the best of them. The defaults are those of a fresh start.

    Attributes:
        run: the id in the records, for checkpoints that hold none.
        settings: what must stay the same for two scores to be compared.
        best: the best checkpoint's ``step``, ``monitor``, ``value``, ``copy``, ``origin`` (a relative path), and the
            ``run`` that it is of, when its ``branch`` was ``started``, and a digest of the settings that
            ``measure`` it.
        handled: the names of the queue's copies that are done with.
        weights: for each branch and step that has been scored, a digest of its weights.
        branch: the latest of the checkpoints that record none. Other weights at a known step begin a new one.
        keeps_units: whether it began in format 1, whose held-out scores were in the data's units by default.
        config: the name of the run's own config that ``settings`` came from.
    """

    run: str = field(default_factory=new_id)
    settings: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    handled: list[str] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)
    branch: dict[str, Any] = field(default_factory=dict)
    keeps_units: bool = False
    config: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "WatchState":
        """The state stored in ``folder``, or an empty one where there is none."""
        path = folder / WATCH_FILE
        if not path.exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) not in (1, FORMAT_VERSION):
                raise InputError(f"expected format version 1 or {FORMAT_VERSION}, got {version}")
            return cls(**{"keeps_units": version == 1 and bool(stored.get("weights"))} | stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be read ({error}). Give another --output to start anew.") from None

    def write(self, folder: Path) -> None:
        """Store the state in ``folder``, atomically."""
        with replacing(folder / WATCH_FILE) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode())

    def update_best(self, value: float, mode: str, **details: Any) -> bool:
        """Record a checkpoint as the best if its monitored ``value`` is. Returns whether it was.

        ``mode`` is ``"min"`` or ``"max"``. A tie keeps the earlier checkpoint, as ``ModelCheckpoint`` does.
        """
        sign = 1 if mode == "max" else -1
        if not math.isfinite(value) or (self.best and sign * value <= sign * self.best["value"]):
            return False
        self.best = {"value": value, **details}
        return True
