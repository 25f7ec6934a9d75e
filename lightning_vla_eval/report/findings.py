"""Notes on what makes a table's figures mean less than they seem to."""

from collections import defaultdict
from collections.abc import Collection

from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.analysis.cautions import episode_cautions
from lightning_vla_eval.analysis.success import Seed, listed
from lightning_vla_eval.records import Evaluation
from lightning_vla_eval.report.loading import Source


def findings(source: Source) -> list[str]:
    """What the checks found in the evaluations that a table shows, or without a table in each run's last scores."""
    found: dict[str, list[Seed]] = defaultdict(list)
    for stored in source.chosen:
        shown = stored.evaluation
        others = [each.evaluation for each in source.model.runs.evaluations if each.evaluation.run == shown.run]
        for note in (*shown.cautions, *episode_cautions(shown.episodes), *_unfair_test(shown, others)):
            found[note].append(stored.seed)
    last = {each.run: each for each in sorted(source.model.runs.scores, key=lambda each: (each.step, each.made))}
    for run, scores in () if source.chosen else last.items():
        for note in scores.cautions:
            found[note].append(source.model.seeds[run])
    count = len({*source.model.seeds.values()})
    return [note if len(seeds) == count else f"Seed {listed(seeds)}: {note}" for note, seeds in found.items()]


def seen_scenes(evaluation: Evaluation, seen: Collection[str]) -> str | None:
    """Say so where some test scenes were played before, with the rate on the rest."""
    scenes = {episode.scene for episode in evaluation.episodes}
    if not (shared := scenes.intersection(seen) - {""}):
        return None
    fresh = factored_rows(episode for episode in evaluation.episodes if episode.scene not in shared)
    rest = "No fresh scene is left: give the simulator more start states, and keep training off the test split."
    if fresh and (row := fresh[0]).rate is not None:
        rest = f"On the other scenes, {row.condition} has {row.successes}/{row.trials} ({row.low:.2f}-{row.high:.2f})."
    return (
        f"{len(shared)} of the {len(scenes)} test scenes were also played when the checkpoint was chosen, so these "
        f"rates may be too high. {rest}"
    )


def _unfair_test(shown: Evaluation, others: list[Evaluation]) -> list[str]:
    if shown.protocol.get("split") != "test":
        return []
    earlier = {(e.task, e.scene) for each in others if each.protocol.get("split") != "test" for e in each.episodes}
    seen = {scene for each in others for scene in each.seen}
    seen |= {episode.scene for episode in shown.episodes if (episode.task, episode.scene) in earlier}
    notes = [*filter(None, [seen_scenes(shown, seen)])]
    steps = {each.step for each in others if each.protocol.get("split") == "test"}
    if shown.step < max(steps) and not shown.selected:
        notes.append(
            f"The test split was played at {len(steps)} steps. If those rates chose this one, it is too high: choose "
            "with `select`, which plays other scenes."
        )
    return notes
