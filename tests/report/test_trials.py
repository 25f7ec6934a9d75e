"""Real trials: reading them as people keep them, the verdict, and the join with a run."""

import json
import random
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from lightning_vla_eval.analysis.sequential import boundary, score_terms, sequential_difference
from lightning_vla_eval.analysis.trials import steps_named
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.report.content import build_reports
from lightning_vla_eval.report.counts import read_counts
from lightning_vla_eval.report.trials import trial_report, verdict
from tests.analysis.records import write_scores

OUTCOMES = {"step=100.ckpt": "0100100010", "step=200.ckpt": "1110111011"}
ROWS = [[name, at + 1, int(end)] for name, ends in OUTCOMES.items() for at, end in enumerate(ends)]
HEADER = ["checkpoint", "trial", "success"]
EXPECTED = {"step=100.ckpt": (3, 10), "step=200.ckpt": (8, 10)}


def spelled(no, yes):
    return [HEADER, *([name, trial, (no, yes)[end]] for name, trial, end in ROWS)]


KEPT_AS = {
    "clean": [HEADER, *ROWS],
    "yes and no": spelled("No", "YES"),
    "booleans": spelled(False, True),
    "floats": spelled(0.0, 1.0),
    "ticks": spelled("\N{CROSS MARK}", "\N{WHITE HEAVY CHECK MARK}"),
    "words": [["Ckpt", "Trial #", "Result"], *spelled("fail", "success")[1:]],
    "no trial number": [["Policy", "Success?"], *(row[::2] for row in ROWS)],
    "title, notes and scores": [["Robot trial on Monday"], [], [*HEADER, "score", "notes"]]
    + [[*row, 0.5, "total miss" * (1 - row[2])] for row in ROWS],
    "merged cells": [HEADER, *([name * (trial == 1), trial, end] for name, trial, end in ROWS)],
    "totals": [HEADER, *ROWS[:10], [ROWS[0][0], "Total", 3], *ROWS[10:], ["", "", 8], ["Overall", "", 0.55]],
    "not yet run": [HEADER, *ROWS, [ROWS[-1][0], 11, ""], [ROWS[-1][0], 12, "n/a"]],
    "a column for each": [["trial", *OUTCOMES, "notes"]]
    + [[at + 1, *(int(ends[at]) for ends in OUTCOMES.values()), "fine"] for at in range(10)]
    + [["mean", 0.3, 0.8]],
    "boxes not yet ticked": [HEADER[::2], *(row[::2] for row in spelled(False, True)[1:]), *[["", False]] * 30],
    "a summary at the side": [[*HEADER, "", "Model", "Success rate"], [*ROWS[0], "", "best", 0.8], *ROWS[1:]],
    "a rate below each": [HEADER, *ROWS[:10], [ROWS[0][0], "", "100%"], *ROWS[10:]],
    "lengths and repeats": [[*HEADER, "step", "run", "attempts"]]
    + [[*row, (300, 80 + 10 * (row[1] % 2))[row[2]], row[1] % 2, 1] for row in ROWS],
    "tables under titles": [
        row for name in OUTCOMES for row in ([name], HEADER[1:], *(each[1:] for each in ROWS if each[0] == name), [])
    ],
    "starts, flags and a sum": [["start", *OUTCOMES, "reset ok", "notes"]]
    + [[f"P{at}", *(ends[at] for ends in OUTCOMES.values()), "yes", "timeout" * (at == 3)] for at in range(10)]
    + [["", 1, 0]],
    "trials across": [["checkpoint", *range(1, 11)], *([name, *ends] for name, ends in OUTCOMES.items())],
    "counts by task": [["task", *OUTCOMES], ["cup", "1/5", "5/5"], ["drawer", "2/5", "3/5"], ["Total", "3/10", "8/10"]],
    "counts": [["Checkpoint", "Successes", "Trials", "Success rate"]]
    + [[name, won, 10, f"{10 * won}%"] for name, (won, _) in EXPECTED.items()]
    + [["Overall", 11, 20, "55%"]],
    "counts in one cell": [["checkpoint", "success"], *([name, f"{won}/10"] for name, (won, _) in EXPECTED.items())],
}


def save(rows, file="trials.csv", separator=","):
    if file.endswith(".xlsx"):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, its in (rows if isinstance(rows, dict) else {"Sheet1": rows}).items():
            sheet = book.create_sheet(name)
            for row in its:
                sheet.append([None if cell == "" else cell for cell in row])
        book.save(file)
    else:
        Path(file).write_text("\n".join(separator.join(map(str, row)) for row in rows))
    return file


def counts(file):
    return {name: (row.successes, row.trials) for name, (row,) in read_counts(Path(file), lambda _: None).items()}


def trials(*files):
    return trial_report(build_reports(files)).trials


@pytest.mark.parametrize("file", ["trials.csv", "trials.xlsx"])
@pytest.mark.parametrize("form", KEPT_AS)
def test_trials_read_the_same_however_they_are_kept(form, file):
    assert counts(save(KEPT_AS[form], file, ";")) == EXPECTED


def test_worksheets_may_each_hold_a_checkpoint_beside_a_summary():
    sheets = {name: [HEADER[1:], *(row[1:] for row in ROWS if row[0] == name)] for name in OUTCOMES}
    assert counts(save(sheets | {"Summary": KEPT_AS["counts"], "Notes": [["hello"]]}, "book.xlsx")) == EXPECTED


def test_worksheets_of_the_same_checkpoints_are_not_pooled_and_a_copy_counts_once():
    cup, drawer = ([HEADER[::2], *[["A", end]] * a, *[["B", end]] * b] for end, a, b in ((1, 20, 4), (0, 4, 20)))
    assert trials(save({"cup": cup, "drawer": drawer}, "tasks.xlsx")).pairings["A", "B"].difference.gap == 0
    assert counts(save({"trials": KEPT_AS["clean"], "old": KEPT_AS["clean"][:15]}, "copy.xlsx")) == EXPECTED


def test_one_lucky_trial_does_not_lead():
    found = trials(save([["checkpoint", "successes", "trials"], ["A", 18, 20], ["B", 5, 20], ["C", 1, 1]]))
    assert verdict(found).startswith("A is better than B. Between A and C it is not settled. Give each at least 5")


def test_the_first_round_and_averaged_weights_are_read():
    assert counts(save([["step", "start", "success"], [500, 1, 0], [900, 1, 1]])) == {
        "step 500": (0, 1),
        "step 900": (1, 1),
    }
    assert counts(save([HEADER, *ROWS[:10], *(["avg_5", *row[1:]] for row in ROWS[10:])]))["avg_5"] == (8, 10)


@pytest.mark.parametrize(
    ("header", "cells", "names"),
    [
        (["Policy version"], lambda name: [name[5]], ["Policy version 1", "Policy version 2"]),
        (["step"], lambda name: [name[5:8]], ["step 100", "step 200"]),
        (["policy", "experiment"], lambda name: ["ACT", name[5]], ["experiment 1", "experiment 2"]),
        (["checkpoint", "step"], lambda name: [name[5], name[5:8]], ["1 / step 100", "2 / step 200"]),
    ],
)
def test_a_setting_that_varies_names_the_checkpoint(header, cells, names):
    rows = [[*header, "trial", "success"], *([*cells(name), trial, end] for name, trial, end in ROWS)]
    assert counts(save(rows)) == dict(zip(names, EXPECTED.values(), strict=True))


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([HEADER, *ROWS, ["b", 1, 0.5]], "line 22, success is '0.5'"),
        ([HEADER, *ROWS, ["b", 1, "2/3"]], "line 22, success is '2/3'"),
        (spelled("", "x"), "success is 'x'"),
        (spelled("-", "yes"), "no trial is marked as a failure"),
        ([["trial", "A", "B"], [1, 0, 1], [2, 1, ""], [3, 1, 1]], "line 3, column 3, success is empty"),
        (spelled("", 1), "no trial is marked as a failure"),
        ([HEADER, *ROWS, *ROWS[:2]], "line 22, trial 1 stands twice, as in line 2"),
        ([["checkpoint", "trials", "successes"], *ROWS], "name that column trial"),
        ([HEADER], "no rows"),
    ],
)
@pytest.mark.parametrize("file", ["trials.csv", "trials.xlsx"])
def test_what_may_be_misread_is_refused(rows, cause, file):
    with pytest.raises(ValueError, match=cause):
        counts(save(rows, file))


def test_a_file_that_is_no_workbook_is_named():
    Path("trials.xlsx").write_text("checkpoint,success")
    with pytest.raises(ValueError, match="no whole Excel workbook"):
        counts("trials.xlsx")


def paired(ends, start="start"):
    rows = [[name, at, end] for name, its in ends.items() for at, end in enumerate(its)]
    return [["checkpoint", start, "success"], *rows]


@pytest.mark.parametrize("start", ["start", "Start position", "seed"])
def test_shared_starts_settle_what_the_rates_alone_do_not(start):
    ends = {"A": "1" * 30 + "0" * 30, "B": "1" * 42 + "0" * 18}
    found = trials(save(paired(ends, start)))
    pairing = found.pairings["A", "B"]
    assert (verdict(found), pairing.lost, pairing.gained, pairing.starts) == ("B is better than A.", 12, 0, 60)
    assert pairing.difference.gap == pytest.approx(-0.2)
    assert "not settled" in verdict(trials(save(paired(ends, "trial"))))


def test_neither_the_order_of_the_rows_nor_counting_them_changes_the_verdict():
    header, *rows = paired({"A": "1101000110", "B": "1111011110", "C": "00010"})
    shuffled = trials(save([header, *random.Random(0).sample(rows, len(rows))]))
    assert shuffled == trials(save([header, *rows]))
    assert trials(save(KEPT_AS["counts"])) == trials(save(KEPT_AS["clean"]))


def test_an_easier_share_of_the_tasks_makes_no_winner():
    rows = [["A", "easy", 81, 90], ["A", "hard", 1, 10], ["B", "easy", 10, 10], ["B", "hard", 18, 90]]
    found = trials(save([["checkpoint", "task", "successes", "trials"], *rows]))
    assert found.leader == "B" and "not settled" in verdict(found)


def test_the_further_trials_that_it_asks_for_settle_it():
    for rng in map(random.Random, range(50)):
        size = rng.choice([10, 20, 40])
        wins = rng.randint(size // 2 + 1, size), rng.randint(0, size // 2)
        further = sequential_difference({0: (wins[0], size)}, {0: (wins[1], size)}).further
        for factor, is_settled in ((1.05, True), (0.85, False)) if further else ():
            grown = factor * (size + further)
            assert sequential_difference(*({0: (won * grown / size, grown)} for won in wins)).is_settled == is_settled


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_equal_policies_seldom_get_a_verdict_though_it_is_looked_at_after_every_trial(rate):
    one, other = np.random.default_rng(0).random((2, 2000, 200)) < rate
    done = np.arange(1, 201)
    in_pairs = score_terms(one, 1, other, 1).cumsum(axis=2)
    for excess, variance, _ in (in_pairs, score_terms(one.cumsum(axis=1), done, other.cumsum(axis=1), done)):
        assert 0 < (abs(excess) > boundary(variance)).any(axis=1).mean() < 0.05


@pytest.mark.parametrize("count", [2, 3])
def test_lerobots_files_are_compared_on_their_seeds(count):
    files = [f"{name}/eval_info.json" for name in "abc"[:count]]
    for file, wins in zip(files, (10, 30, 12), strict=False):
        Path(file).parent.mkdir()
        Path(file).write_text(json.dumps({"per_episode": [{"seed": at, "success": at < wins} for at in range(40)]}))
    found = trials(*files)
    assert found.pairings[files[0], files[1]].starts == 40 and verdict(found).startswith(f"{files[1]} is better")


def test_several_training_seeds_get_no_verdict_on_single_weights():
    rows = [[name, seed, won, 50] for name, won in (("A", 10), ("B", 45)) for seed in (0, 1)]
    assert trial_report(build_reports([save([["model", "seed", "successes", "trials"], *rows])])) is None


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["100", "0.2k", "last.ckpt"], [100, 200]),
        (["out/checkpoints/000100/pretrained_model", "out/checkpoints/000200/pretrained_model"], [100, 200]),
        (["best.ckpt / step 100", "last.ckpt / step 200"], [100, 200]),
        (["epoch=100.ckpt", "epoch=200.ckpt", "step=1000"], []),
        (["act_100", "pi0_200"], []),
        (["1,100", "1,200", "100 epochs", "200_demos"], []),
        (["act / step 100", "diffusion / step 200"], []),
        (["lr=0.1/step=100.ckpt", "lr=0.2/step=200.ckpt"], []),
        (["step100_act", "step200_dp"], []),
        (["epoch=0-step=100-val_loss=0.31.ckpt", "epoch=1-step=200-val_loss=0.2.ckpt"], [100, 200]),
        (["act_step100", "pi0_step200"], []),
        (["version_0/step=100.ckpt", "version_1/step=200.ckpt"], []),
        (["step=100.ckpt", "step=100-v1.ckpt"], []),
    ],
)
def test_a_name_is_joined_only_with_a_step_that_it_clearly_gives(names, steps):
    assert [*steps_named(names, [100, 200]).values()] == steps


@pytest.mark.parametrize("kind", ["terminal", "markdown", "latex", "html"])
def test_the_join_shows_which_score_tracks_the_robot(capsys, kind):
    write_scores("run", robust_action_error=[0.3, 0.2, 0.1], energy_score=[0.1, 0.2, 0.3])
    rows = [["step=100.ckpt", 2, 40], ["step=200.ckpt", 30, 40], ["step=300.ckpt", 33, 40], ["pretrained", 1, 40]]
    file = save([["checkpoint", "successes", "trials"], *rows])
    main(["report", file, "run", "--format", kind])
    printed = capsys.readouterr().out
    assert "(2) is ranked as on your robot by: robust action error." in printed
    assert "No held-out scores are joined with pretrained" in printed
    main(["report", file, "run", "--json"])
    (tracking,) = json.loads(capsys.readouterr().out)["trials"]["tracking"]
    assert [each["pairs_in_order"] for each in tracking["agreement"].values()] == [2, 0]
    assert tracking["agreement"]["energy_score"]["success_lost"] == pytest.approx(31 / 40)
