"""What a reader of one evaluation's rates should know about its episodes."""

from collections.abc import Sequence

from lightning_vla_eval.analysis.success import count_successes, listed, scene_of
from lightning_vla_eval.records import Episode
from lightning_vla_eval.records.types import NON_FINITE


def episode_cautions(episodes: Sequence[Episode]) -> list[str]:
    """Plain sentences on scenes that were solved at reset, scenes that repeat, and non-finite actions.

    Args:
        episodes: those of one evaluation.

    Returns:
        One text for each of the three that occurs, and none for a sound evaluation.

    Example:
        >>> twice = [Episode("toy", "in_distribution", "none", "push", n, "", "success", 9, "9f2c") for n in (0, 1)]
        >>> episode_cautions(twice)[0].split(". ")[0]
        'Scenes repeat: the 2 episodes of in_distribution start from 1 distinct scene'
    """
    return list(cautions_by_kind(episodes).values())


def cautions_by_kind(episodes: Sequence[Episode]) -> dict[str, str]:
    """The texts of :func:`episode_cautions`, under names that do not change with the counts."""
    found = {"solved": _solved(episodes), "repeats": _repeats(episodes), "non-finite": _non_finite(episodes)}
    return {kind: text for kind, text in found.items() if text}


def _solved(episodes: Sequence[Episode]) -> str | None:
    solved = [episode for episode in episodes if episode.outcome == "solved_at_reset"]
    if not solved:
        return None
    conditions = listed(dict.fromkeys(episode.condition for episode in solved))
    return (
        f"{len(solved)} of {len(episodes)} episodes were already solved at reset, before the policy acted (under "
        f"{conditions}; the first is episode {solved[0].episode} of {solved[0].task}). They count in no rate, gap or "
        "score. Draw starts away from the goal, or tighten the test of success."
    )


def _repeats(episodes: Sequence[Episode]) -> str | None:
    rows = [row for row in count_successes(episodes, seed=0) if row.has_repeats]
    if not rows:
        return None
    scenes = len(set(map(scene_of, (rows[0].played or {}).values())))
    others = f", and they repeat under {listed(row.condition for row in rows[1:])} too" if rows[1:] else ""
    return (
        f"Scenes repeat: the {rows[0].trials} episodes of {rows[0].condition} start from {scenes} distinct "
        f"scene{'s' * (scenes > 1)}{others}. Intervals and tests go by the scenes, so more episodes will not narrow "
        "them. Draw each start at reset, and let its fingerprint cover all that varies."
    )


def _non_finite(episodes: Sequence[Episode]) -> str | None:
    count = sum(episode.detail == NON_FINITE for episode in episodes)
    if not count:
        return None
    return (
        f"The policy gave non-finite actions (NaN or infinity) in {count} episode{'s' * (count > 1)}, each of which "
        "counts as a failure. Look for diverged weights, or a normaliser that divides by a spread of 0."
    )
