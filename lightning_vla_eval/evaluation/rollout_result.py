"""What one evaluation's rollouts leave behind."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_vla_eval.evaluation.rollouts import Rollouts
from lightning_vla_eval.sim import Episode
from lightning_vla_eval.sim.messages import Replay


@dataclass
class RolloutResult:
    """One evaluation.

    Attributes:
        episodes: sorted by condition, task and episode.
        protocol: the settings that ran, with every default filled in.
        failures: each condition's first failed episode, and what it takes to play it again.
    """

    episodes: list[Episode] = field(default_factory=list)
    protocol: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, tuple[Episode, Replay]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence["RolloutResult"]) -> "RolloutResult":
        """The whole, from each rank's part."""
        episodes = sorted((episode for part in parts for episode in part.episodes), key=lambda episode: episode.order)
        result = cls(episodes, parts[0].protocol)
        for part in parts:
            for failure in part.failures.values():
                result.offer_failure(*failure)
        return result

    def offer_failure(self, episode: Episode, replay: Replay) -> None:
        if episode.condition not in self.failures or episode.order < self.failures[episode.condition][0].order:
            self.failures[episode.condition] = episode, replay


def describe(rollouts: Rollouts, counts: Mapping[str, int], timeout: float) -> dict[str, Any]:
    """The protocol as it will be read back: a NumPy value or a path would stop the records from being written."""
    counts = {"seed": rollouts.seed, "episodes": rollouts.episode_count, **counts}
    return {
        "suite": rollouts.suite.name,
        "split": rollouts.split,
        **{name: int(count) for name, count in counts.items()},
        "timeout": float(timeout),
        "settings": json.loads(json.dumps(rollouts.suite.protocol(), default=_as_json)),
    }


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
