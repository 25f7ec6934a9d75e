"""The result of an evaluation, and its logged keys: their names, their values and which way is better."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lightning_vla_eval.analysis import factored_rows, selection_score
from lightning_vla_eval.evaluation.held_out.errors import PHASES
from lightning_vla_eval.evaluation.held_out.loaders import loaders_with_paths
from lightning_vla_eval.evaluation.rollout.settings import Rollouts
from lightning_vla_eval.records import REFERENCE, Episode, Evaluation, HeldOutDetail, HeldOutScores, Origin
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.sim.simulator import Video

#: The mode of a monitor that keeps the best checkpoint, or None where neither end is best.
Mode = Literal["min", "max"] | None
_MOST_CURVES = 32
_FOR_EACH_CONDITION = ("success", "success_low", "success_high", "gap")


@dataclass(frozen=True)
class Result:
    """What :meth:`Evaluator.evaluate` returns. Its numbers are the same on every rank.

    Attributes:
        metrics: each logged key's value, such as ``"val/energy_score"`` or ``"rollout/success"``.
        monitor_values: the same for choosing a checkpoint, with each broken episode counted against it.
        modes: for each key, ``"min"`` or ``"max"`` as a monitor needs it, or None where neither end is best.
        episodes: the rollouts, sorted by condition, task and number. Empty where none were played.
        protocol: the rollouts' settings, with every default filled in.
        scores: the held-out part of ``metrics``, without the evaluator's ``name`` before the keys.
        held_out_protocol: what those scores depend on: ``num_samples``, ``max_examples``, ``seed``, and by loader the
            ``action_scale`` that was used. Empty where no pass ran.
        sampled_chunks: by key, a few samples ``(N, S, H, A)`` and their targets ``(N, H, A)`` to draw.
        details: by loader, where the error lies. ``metrics`` holds a summary of it.
        videos: each condition's first failure, on rank 0, where videos were asked for.
        cautions: on rank 0, the checks' findings that bear on these numbers.

    Example:
        >>> result = Result(scores={"val/energy_score": 0.1, "val/sample_spread": 0.3}, name="ema")
        >>> result.modes
        {'ema/val/energy_score': 'min', 'ema/val/sample_spread': None}
    """

    scores: dict[str, float] = field(default_factory=dict)
    episodes: list[Episode] = field(default_factory=list, repr=False)
    protocol: dict = field(default_factory=dict)
    name: str | None = None
    suite: Suite | None = field(default=None, repr=False)
    #: The ``higher_is_better`` of each of the user's own metrics.
    higher_is_better: Mapping[str, bool | None] = field(default_factory=dict, repr=False)
    seconds: dict[str, float] = field(default_factory=dict)
    sampled_chunks: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, repr=False)
    videos: list[tuple[Episode, Video]] = field(default_factory=list, repr=False)
    rank: int = 0
    cautions: list[str] = field(default_factory=list, repr=False)
    held_out_protocol: dict = field(default_factory=dict, repr=False)
    details: dict[str, HeldOutDetail] = field(default_factory=dict, repr=False)

    @property
    def prefix(self) -> str:
        """What stands before each key."""
        return f"{self.name}/" if self.name else ""

    @cached_property
    def metrics(self) -> dict[str, float]:
        parts = {held_out_key(*key): value for key, value in _detail_values(self.details)}
        values = self.scores | parts | self._rollout_values(self.episodes) | self.seconds
        return {self.prefix + key: value for key, value in values.items()}

    @cached_property
    def monitor_values(self) -> dict[str, float]:
        if not self.metrics.get(f"{self.prefix}rollout/errors"):
            return self.metrics

        def settled(in_reference: Literal["success", "failure"]) -> dict[str, float]:
            outcomes = [in_reference if each.condition == REFERENCE else "failure" for each in self.episodes]
            pairs = zip(self.episodes, outcomes, strict=True)
            return self._rollout_values([replace(e, outcome=end) if e.outcome == "error" else e for e, end in pairs])

        # A gap is at its worst where the reference succeeded.
        worst = settled("failure") | {
            key: gap for key, gap in settled("success").items() if key.startswith("rollout/gap/")
        }
        return self.metrics | {self.prefix + key: value for key, value in worst.items() if key != "rollout/errors"}

    @property
    def modes(self) -> dict[str, Mode]:
        return self.modes_of(key.removeprefix(self.prefix) for key in self.monitor_values)

    def modes_of(self, keys: Iterable[str]) -> dict[str, Mode]:
        """The modes of these keys, which lack the prefix, under their whole names."""
        modes: dict[str, Mode] = {}
        for key in keys:
            group, name, *_ = key.split("/")
            higher: bool | None = group == "rollout" and name not in ("errors", "seconds")
            if group == "val":
                higher = self.higher_is_better.get(
                    name, None if name in ("sample_spread", "start_rate") or name.endswith("_se") else False
                )
            elif group in ("val_by_dimension", "val_by_step", "val_by_phase"):
                higher = None
            modes[self.prefix + key] = None if higher is None else "max" if higher else "min"
        return modes

    def records(self, origin: Origin, step: int, **details: Any) -> tuple[HeldOutScores | None, Evaluation | None]:
        """The held-out scores and the episodes as records, or None for a part that did not run.

        ``details`` are further fields of a ``Record``.
        """
        which, details = (origin.run, self.name, step, origin.training_seed), details | {"branch": origin.branch}
        scores = HeldOutScores(*which, self.scores, self.held_out_protocol, self.details, **details)
        return scores if self.scores else None, Evaluation(
            *which, self.protocol, self.episodes, **details
        ) if self.episodes else None

    def _rollout_values(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Errors are left out of the rates, and a rate of no episodes has no key."""
        if not episodes or self.suite is None:
            return {}
        rows = factored_rows(episodes)
        rates = [row.rate for row in rows if row.rate is not None]
        values = {
            "success": rows[0].rate,
            "score": selection_score(episodes),
            "success_mean": sum(rates) / len(rates) if rates else None,
            "success_worst": min(rates, default=None),
            "errors": float(sum(row.errors for row in rows)),
        }
        for row in rows:
            figures = zip(_FOR_EACH_CONDITION, (row.rate, row.low, row.high, row.gap), strict=True)
            values |= {f"{kind}/{row.condition}": figure for kind, figure in figures}
        groups, wins = _task_groups(self.suite), defaultdict(list)
        for episode in (rows[0].played or {}).values():
            for key in groups[episode.task]:
                wins[key].append(episode.outcome == "success")
        values |= {key: sum(each) / len(each) for key, each in wins.items()}
        return {f"rollout/{key}": value for key, value in values.items() if value is not None}


def named_loaders(loaders: Any) -> dict[str, Any]:
    """Held-out loaders by the endings of their keys: a dict's names, or else ``loader_N``. A single one has none."""
    found = loaders_with_paths(loaders)
    names = _labels("_".join(path) or f"loader_{index}" for index, (path, _) in enumerate(found))
    return {name if len(found) > 1 else "": loader for name, (_, loader) in zip(names, found, strict=True)}


def held_out_key(score: str, loader: str) -> str:
    """A score's key. Those of parts have a heading of their own, so as not to bury the main curves."""
    key = f"val_{score}" if score.startswith("by_") else f"val/{score}"
    return f"{key}/{loader}" if loader else key


def _detail_values(details: Mapping[str, HeldOutDetail]) -> Iterator[tuple[tuple[str, str], float]]:
    """The score's and the loader's name, and the value, of each detail that every logger gets as a curve."""
    for loader, detail in details.items():
        values = {f"by_dimension/action_error/{at}": each for at, each in enumerate(detail.by_dimension[:_MOST_CURVES])}
        for steps in np.array_split(range(len(detail.by_step)), min(len(detail.by_step), PHASES) or 1):
            errors = [error for step in steps if (error := detail.by_step[step]) is not None]
            values |= {f"by_step/action_error/from_{steps[0]:02}": sum(errors) / len(errors)} if errors else {}
        values |= {f"by_phase/action_error/{at + 1}_of_{PHASES}": each for at, each in enumerate(detail.by_phase)}
        values["start_rate"] = detail.start_rate
        yield from (((name, loader), value) for name, value in values.items() if value is not None)


def task_keys(tasks: Iterable[str], loader: str) -> dict[str, str]:
    """The key of each held-out task's energy score."""
    tasks = sorted(tasks)
    keys = (held_out_key(f"by_task/energy_score/{label}", loader) for label in _labels(tasks))
    return dict(zip(tasks, keys, strict=True))


def _labels(names: Iterable[str]) -> list[str]:
    """The names in letters that every logger takes. One that is then empty or taken gets its number."""
    labels: list[str] = []
    for name in names:
        label = re.sub(r"[^\w.\-]+", "_", name).strip("_")[:120]
        while label in labels or not label.strip("."):
            label += f"_{len(labels)}"
        labels.append(label)
    return labels


def rollout_keys(rollouts: Rollouts) -> list[str]:
    """The keys that these rollouts will give."""
    keys = ["success", "score", "success_mean", "success_worst"]
    keys += [f"{kind}/{name}" for name in rollouts.condition_names for kind in _FOR_EACH_CONDITION]
    keys += dict.fromkeys(key for keys in _task_groups(rollouts.suite).values() for key in keys)
    return [f"rollout/{key}" for key in (*keys, "errors", "seconds")]


def _task_groups(suite: Suite) -> dict[str, list[str]]:
    """For each task, the keys that its reference episodes count in besides the overall rate."""
    has_suites = any(task.suite for task in suite.tasks)
    return {
        task.name: [
            *([f"success_by_suite/{task.suite or suite.name}"] if has_suites else []),
            *([f"success_by_task/{task.name}"] if has_suites or len(suite.tasks) > 1 else []),
        ]
        for task in suite.tasks
    }
