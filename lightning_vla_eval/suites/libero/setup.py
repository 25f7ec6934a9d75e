"""What a LIBERO simulator needs to know of its suite."""

from collections.abc import Sequence
from typing import Protocol as Interface

from lightning_vla_eval.suites.libero.protocols import Protocol
from lightning_vla_eval.suites.libero.tasks import LiberoTask


class LiberoSetup(Interface):
    tasks: Sequence[LiberoTask]
    settings: Protocol
    cameras: list[str]
    loaded_tasks: int
    true_state: bool
