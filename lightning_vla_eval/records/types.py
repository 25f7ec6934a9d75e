"""The types of the records, and the rule for when two results can be compared."""

import json
import time
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from importlib import metadata
from typing import Any, Literal

from lightning_vla_eval.records.details import HeldOutDetail
from lightning_vla_eval.records.runs import Branch

Outcome = Literal["success", "timeout", "failure", "error", "solved_at_reset"]
#: The name of the condition that gaps are measured from.
REFERENCE = "in_distribution"
#: The ``detail`` of an episode that the policy ended with a NaN or an infinity.
NON_FINITE = "non-finite action"
#: The axes in the order of a table's rows. A suite may name further ones.
AXES = ("none", "language", "object", "spatial", "initial state", "camera", "lighting", "embodiment")
#: Settings of a protocol that do not change what is measured.
_INCIDENTAL = ("workers", "timeout", "max_batch", "episodes")


@cache
def library_versions() -> dict[str, str]:
    """The installed versions of the libraries that can change a result."""
    names = ("lightning-vla-eval", "lightning", "torch", "mujoco", "numpy")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


@dataclass(frozen=True)
class Episode:
    """The result of one rollout.

    Attributes:
        suite, condition, axis, task, episode: which episode it was. ``episode`` is its number within the task.
        instruction: what the policy was told.
        outcome: ``"timeout"`` is out of steps; ``"failure"`` is any other bad end, non-finite actions and unstable
            physics included; ``"error"`` is a broken simulator, which says nothing about the policy. Nor does
            ``"solved_at_reset"``: a scene that was solved before the policy acted.
        steps: the control steps that ran, out of ``max_steps``.
        scene: a fingerprint of the start state.
        progress: how near the task was to done at the end, from 0 to 1.
        detail: why it ended, where the outcome does not say: an error's traceback, for one.

    Example:
        >>> Episode("tabletop", "recoloured", "object", "push", 7, "push it", "success", 41, "9f2c").order
        ('recoloured', 'push', 7)
    """

    suite: str
    condition: str
    axis: str
    task: str
    episode: int
    instruction: str
    outcome: Outcome
    steps: int
    scene: str
    max_steps: int = 0
    progress: float = 0.0
    detail: str = ""

    @property
    def order(self) -> tuple[str, str, int]:
        """The key that results are sorted by, unique within one evaluation."""
        return self.condition, self.task, self.episode

    @property
    def is_trial(self) -> bool:
        """Whether it counts in a success rate: the simulator did not break, and the scene was not solved at reset."""
        return self.outcome not in ("error", "solved_at_reset")


@dataclass(frozen=True)
class Record:
    """The weights that a record belongs to.

    Attributes:
        run: tells apart runs that share a folder; a resumed run keeps it.
        name: the callback's or the evaluator's name.
        step: the optimizer steps behind the weights, as in a checkpoint's ``global_step``.
        training_seed: the seed that the run began with, where it is known.
        branch: the stretch of the run that trained the weights, with its recipe.
        checkpoint: a digest of the file that a command scored.
        made: when the record was made, in seconds since 1970; 0 where that is unknown.
        cautions: what the checks found wrong with this evaluation.
    """

    run: str
    name: str | None
    step: int
    training_seed: int | None
    _: KW_ONLY
    branch: Branch = field(default_factory=Branch, compare=False, repr=False)
    checkpoint: str | None = field(default=None, compare=False)
    made: float = field(default_factory=time.time, compare=False, repr=False)
    cautions: list[str] = field(default_factory=list, compare=False, repr=False)

    @property
    def key(self) -> tuple[str, str | None, int]:
        """The run, the name and the step."""
        return self.run, self.name, self.step

    @property
    def seed(self) -> int | str:
        """What tables call the training seed: the run's id where no seed is known."""
        return self.run if self.training_seed is None else self.training_seed


@dataclass(frozen=True)
class Evaluation(Record):
    """All the episodes that one set of weights played under one protocol. :func:`read_records` returns these.

    Attributes:
        run, name, step, training_seed: as in :class:`Record`.
        protocol: the rollouts' settings, with every default filled in.
        episodes: sorted by condition, task and number.
        versions: of the libraries that can change a result.
        selected: whether ``select`` or the demo chose these weights from several.
        seen: those of its scenes that were played before, to choose the weights.

    Example:
        >>> Evaluation("a1b2", None, step=500, training_seed=0, protocol={"split": "test"}, episodes=[]).key
        ('a1b2', None, 500)
    """

    protocol: dict[str, Any]
    episodes: list[Episode]
    versions: dict[str, str] = field(default_factory=library_versions)
    selected: bool = field(default=False, compare=False)
    seen: list[str] = field(default_factory=list, compare=False, repr=False)


@dataclass(frozen=True)
class HeldOutScores(Record):
    """What one set of weights scored on held-out data. :func:`read_scores` returns these.

    Attributes:
        run, name, step, training_seed: as in :class:`Record`.
        scores: by logged key, less the callback's name, such as ``"val/energy_score"``. NaN marks a diverged policy.
        protocol: the pass's settings, with the ``action_scale`` of each loader. Empty in format 1.
        by_loader: each loader's details, under its name, which is ``""`` for a single one.

    Example:
        >>> HeldOutScores("a1b2", None, step=500, training_seed=None, scores={"val/energy_score": 0.1}).seed
        'a1b2'
    """

    scores: dict[str, float]
    protocol: dict[str, Any] = field(default_factory=dict, compare=False)
    by_loader: dict[str, HeldOutDetail] = field(default_factory=dict, compare=False, repr=False)


def as_stored(settings: Any) -> Any:
    """Settings as they read back from JSON, with NumPy values as numbers and any other object as its text."""
    return json.loads(json.dumps(settings, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


def comparable(protocol: dict[str, Any]) -> dict[str, Any]:
    """The part of a protocol that must be equal for two evaluations to measure the same thing."""
    return {key: value for key, value in protocol.items() if key not in _INCIDENTAL}


def differences(one: dict[str, Any], other: dict[str, Any]) -> dict[str, str]:
    """For each of the nested settings in which two results differ, a phrase that gives both values."""
    found: dict[str, str] = {}
    for key in one | other:
        mine, theirs = one.get(key), other.get(key)
        if isinstance(mine, dict) and isinstance(theirs, dict):
            found |= {f"{key}.{inner}": phrase for inner, phrase in differences(mine, theirs).items()}
        elif mine != theirs:
            found[key] = f"{key} is {mine!r} against {theirs!r}"
    return found
