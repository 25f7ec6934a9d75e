"""Where weights come from: runs, their branches, and the recipes that tell models apart.

A *run* is one training from step 0. A *branch* is one call of ``fit`` in it: each resume, fork or rollback begins a new
one. A *model* is a recipe, and its runs are its training seeds. docs/records.md has the whole picture.
"""

import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from typing import Any


def new_id() -> str:
    """A random id for a run, a branch or a record."""
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Branch:
    """One unbroken stretch of a run's training. The default stands for a run whose branches were not recorded.

    Attributes:
        id: unique within the run.
        started: when it began, in seconds since 1970.
        recipe: the settings that it trained with, by dotted name.
        ancestors: for each branch that it continues, the step at which it left that one.
        is_training: False for a call of ``Trainer.validate``.
    """

    id: str = ""
    started: float = 0.0
    recipe: dict[str, Any] = field(default_factory=dict)
    ancestors: dict[str, int] = field(default_factory=dict)
    is_training: bool = True

    def passed_through(self, other: "Branch", step: int) -> bool:
        """Whether the weights that ``other`` had at ``step`` are part of this branch's history."""
        return other.id == self.id or step <= self.ancestors.get(other.id, -1)


@dataclass(frozen=True)
class Origin:
    """The run and the branch that weights come from, as checkpoints store it.

    Example:
        >>> first = Origin.new(training_seed=0, recipe={"model.lr": 0.1})
        >>> resumed = first.continued(step=500, recipe={"model.lr": 0.1})
        >>> [resumed.branch.passed_through(first.branch, step) for step in (500, 600)]
        [True, False]
    """

    run: str
    training_seed: int | None
    branch: Branch = field(default_factory=Branch)

    @classmethod
    def new(cls, training_seed: int | None, recipe: dict[str, Any]) -> "Origin":
        """The first branch of a new run."""
        return cls(run := new_id(), training_seed, Branch(run, time.time(), recipe))

    def continued(self, step: int, recipe: dict[str, Any]) -> "Origin":
        """A new branch that goes on from this one's weights at ``step``."""
        ancestors = {name: min(left, step) for name, left in (self.branch.ancestors | {self.branch.id: step}).items()}
        # Later than its parent, even on a machine whose clock is behind.
        return replace(self, branch=Branch(new_id(), max(time.time(), self.branch.started + 1e-3), recipe, ancestors))

    def as_dict(self) -> dict[str, Any]:
        """As plain values, which a checkpoint can hold and ``weights_only`` can read."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Any) -> "Origin | None":
        """What :meth:`as_dict` gave, among other keys; or None for anything else. Format 1 has no branch."""
        if not isinstance(stored, dict) or not {"run", "training_seed"} <= stored.keys():
            return None
        return cls(stored["run"], stored["training_seed"], Branch(**stored.get("branch", {})))
