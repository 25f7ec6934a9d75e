"""Small run folders, written from strings: ``1`` is a success, ``0`` a failure, ``t`` a time-out and ``e`` an error."""

from lightning_vla_eval.analysis.success import by_condition, count_successes
from lightning_vla_eval.records import Branch, Episode, Evaluation, HeldOutScores, RecordWriter
from lightning_vla_eval.report.content import build_reports

OUTCOMES = {"1": "success", "0": "failure", "t": "timeout", "e": "error"}
PROTOCOL = {"suite": "toy", "split": "test", "seed": 0, "episodes": 4, "execute": 4, "workers": 2, "settings": {}}
BRANCH = Branch(recipe={"model.lr": 0.1})
USUAL = {"in_distribution": "1111", "dim": "10t0"}


def episodes(outcomes, task="push", suite="toy", instruction="push it", scene="scene"):
    return [
        Episode(
            suite,
            condition,
            "none" if condition == "in_distribution" else "lighting",
            task,
            index,
            instruction,
            OUTCOMES[letter],
            10,
            f"{scene}{index}",
        )
        for condition, letters in outcomes.items()
        for index, letter in enumerate(letters)
    ]


def results(*seeds, **details):
    rows = [r for seed, outcomes in enumerate(seeds) for r in count_successes(episodes(outcomes, **details), seed)]
    return by_condition(rows, "in_distribution")


def build_report(*arguments, **options):
    (report,) = build_reports(*arguments, **options)
    return report


def write(folder, outcomes=USUAL, *, seed=0, step=100, run=None, name=None, **protocol):
    played = outcomes if isinstance(outcomes, list) else episodes(outcomes)
    evaluation = Evaluation(run or f"run{seed}", name, step, seed, PROTOCOL | protocol, played, {}, branch=BRANCH)
    RecordWriter(folder).add(evaluation)
    return evaluation


def write_scores(folder, seed=0, ending="", **curves):
    """Each curve gives a value for the steps 100, 200 and so on."""
    for index, values in enumerate(zip(*curves.values(), strict=True), start=1):
        scores = {f"val/{metric}{ending}": value for metric, value in zip(curves, values, strict=True)}
        RecordWriter(folder).add(HeldOutScores(f"run{seed}", None, 100 * index, seed, scores, branch=BRANCH))
