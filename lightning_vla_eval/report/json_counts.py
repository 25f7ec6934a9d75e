"""Reads success counts from LeRobot's ``eval_info.json``, or from a report's own JSON."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import UNKNOWN_SEED, SuccessCounts, listed
from lightning_vla_eval.records import AXES, REFERENCE


def read_json_counts(path: Path, warn: Callable[[str], object]) -> dict[str, list[SuccessCounts]]:
    """The counts in a JSON file, by model."""
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not one whole JSON document: {error}. Records end in .jsonl.") from None
    keys = set(document) if isinstance(document, dict) else set()
    try:
        if keys & {"per_task", "per_episode"}:
            return {"": _from_lerobot(document, warn)}
        if keys >= {"format_version", "models"}:
            return {each["model"]: _from_report(each) for each in document["models"] if each["conditions"]}
        if keys >= {"format_version", "conditions"}:
            return {"": _from_report(document)}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"this looks like LeRobot's or a report's JSON, but a field is amiss: {error!r}.") from None
    raise InputError(
        "this JSON is neither LeRobot's eval_info.json, with per_task or per_episode, nor a report's. "
        "Give a run's folder, or a CSV of condition, successes and episodes."
    )


def _from_lerobot(document: dict[str, Any], warn: Callable[[str], object]) -> list[SuccessCounts]:
    outcomes: dict[tuple[str, str], list[bool]] = defaultdict(list)
    groups: dict[str, list[bool]] = defaultdict(list)
    for task in document.get("per_task", ()):
        outcomes[f"{task['task_group']} {task.get('task_id')}", ""] += task["metrics"]["successes"]
        groups[task["task_group"]] += task["metrics"]["successes"]
    for episode in () if "per_task" in document else document["per_episode"]:
        # Episodes with the same seed start alike.
        outcomes["", "" if episode.get("seed") is None else str(episode["seed"])].append(episode["success"])
    ends = [end for each in outcomes.values() for end in each]
    if not ends or not set(ends) <= {False, True}:
        raise InputError("LeRobot's results must say of each episode whether it succeeded, as true or false.")
    if (tasks := len(document.get("per_task", ()))) > 1:
        shares = listed(f"{name} {sum(group)}/{len(group)}" for name, group in groups.items())
        warn(f"LeRobot's {tasks} tasks are summed: {shares}.")
    by_start = {key: (int(sum(each)), len(each)) for key, each in outcomes.items()}
    return [SuccessCounts(REFERENCE, AXES[0], UNKNOWN_SEED, int(sum(ends)), len(ends), by_start=by_start)]


def _from_report(document: dict[str, Any]) -> list[SuccessCounts]:
    found = []
    for condition in document["conditions"]:
        for row in condition["seeds"]:
            counts = successes, episodes, _ = row["successes"], row["episodes"], row["errors"]
            if not all(isinstance(count, int) and count >= 0 for count in counts) or successes > episodes:
                raise InputError(f"{condition['condition']} has {successes!r} successes in {episodes!r} episodes.")
            found.append(
                SuccessCounts(
                    condition["condition"],
                    condition["axis"],
                    row["seed"],
                    successes,
                    episodes,
                    row["errors"],
                    worth=row.get("effective_episodes"),
                )
            )
    return found
