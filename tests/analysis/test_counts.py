import json
import random

import pytest

from lightning_vla_eval.analysis.success import UNKNOWN_SEED
from lightning_vla_eval.report.counts import read_counts
from lightning_vla_eval.report.data_formats import as_csv, as_json
from lightning_vla_eval.report.sheet import MOST_BYTES, MOST_ROWS
from tests.analysis.records import build_report, write

HEADER = "condition,axis,seed,successes,episodes\n"
CLEAN = (
    HEADER + "in_distribution,none,0,95,100\nin_distribution,none,1,92,100\ncafé,light,0,7,100\ncafé,light,1,0,100\n"
)
EXPECTED = [
    ("in_distribution", "none", 0, 95, 100),
    ("in_distribution", "none", 1, 92, 100),
    ("café", "light", 0, 7, 100),
    ("café", "light", 1, 0, 100),
]
LINES = CLEAN.splitlines()
SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(";100", ";100,0"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "markdown": "\n".join(f"| {line.replace(',', ' | ')} |" for line in (LINES[0], ":--,--,--,--,--:", *LINES[1:])),
    "title and empty rows": "Results, March,,,\n,,,,\n" + CLEAN.replace("\n", "\r\n,,,,\r\n\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.replace(HEADER, HEADER.title()).replace("in_distribution", "In Distribution"),
    "other order and columns": "\n".join(",".join(["x", *reversed(line.split(",")), ""]) for line in LINES),
    "quotes and padding": "\n".join(", ".join(f'" {cell}"' for cell in line.split(",")) for line in LINES),
    "floats": CLEAN.replace(",100", ",1e2").replace(",1,", ",1.0,").replace("95", "95.00"),
    "merged cells": CLEAN.replace("in_distribution,none,1", ",,1").replace("café,light,1", ",,1"),
    "two files joined": "\n".join([*LINES[:3], LINES[0], *LINES[3:]]),
    "joined in another order": "\n".join([*LINES[:3], *(",".join(LINES[at].split(",")[::-1]) for at in (0, 3, 4))]),
    "a title that names columns": "Each condition with success and episodes\n" + CLEAN.replace(",", " "),
    "other headings": CLEAN.replace("successes,episodes", "n_success,Num Trials"),
    "success of 100 episodes": CLEAN.replace("successes", "success"),
}


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "counts.csv").write_bytes(content.encode(encoding))
    return [(t.condition, t.axis, t.seed, t.successes, t.trials) for t in read_counts(tmp_path / "counts.csv")[""]]


def read_all(tmp_path, content, name="counts.csv"):
    """Each model's successes and episodes by condition and seed, and the notes. A semicolon ends a line."""
    (tmp_path / name).write_text(content.replace(";", "\n"))
    notes = []
    models = read_counts(tmp_path / name, notes.append)
    found = {name: {(t.condition, t.seed): (t.successes, t.trials) for t in rows} for name, rows in models.items()}
    return found, " ".join(notes)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, SAVED_AS[form]) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_encodings_of_spreadsheets_are_read(tmp_path, encoding):
    assert read(tmp_path, CLEAN, encoding) == EXPECTED


@pytest.mark.parametrize(
    "footer", ["Total,,,194,400", "Total,,2,194,400", "café,light,mean,3.5,100", ",,std,5,100", "Source: us"]
)
def test_totals_and_remarks_are_left_out_aloud(tmp_path, footer):
    with pytest.warns(UserWarning, match="line 6"):
        assert read(tmp_path, CLEAN + footer) == EXPECTED


@pytest.mark.parametrize("cell", ['"1,200"', "1.200", "1 200", "1'200", "1\N{NO-BREAK SPACE}200"])
def test_thousands_may_be_grouped(tmp_path, cell):
    assert read(tmp_path, f"{HEADER}a,b,0,5,{cell}")[0][-1] == 1200


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "expected a header"),
        (HEADER, "no rows"),
        (CLEAN.replace("episodes", "n"), "found no episodes"),
        (CLEAN.replace("95", "0.95"), "line 2, successes must be a whole number.*0.95"),
        (CLEAN.replace("95", "95%"), "line 2, successes must be a whole number"),
        (CLEAN.replace("95", "-1"), "line 2, successes must be a whole number"),
        (CLEAN.replace("95", ""), "line 2, successes must be a whole number"),
        (CLEAN.replace("95", "101"), "101 successes in 100"),
        (CLEAN.replace("95,100", "0,0"), "0 successes in 0"),
        (CLEAN.replace("95,100", "1,1.000"), "may be 1 or 1000"),
        (CLEAN.replace("95,100", "1,1,000"), "more cells than headings"),
        (CLEAN.replace("none,1", "none,0"), "line 3, seed 0 stands twice"),
        (CLEAN.replace("light,1", "camera,1"), "line 5, café has the axis 'camera'"),
        (HEADER.replace("\n", ",step\n") + "a,b,0,1,2,500\na,b,1,1,2,900", "step is 900, but 500"),
        ("PK\x03\x04\x14\0\0\0\x08\0", "Save the table as CSV"),
        pytest.param("x" * (MOST_BYTES + 1), "too large", id="too many bytes"),
        pytest.param(HEADER + "".join(f"a,b,{i},1,2\n" for i in range(MOST_ROWS + 1)), "at most", id="too many rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("headings", "rows", "successes"),
    [
        ("success,episodes", ["96%,500", "0,500"], [480, 0]),
        ("success,episodes", ["0.96,500", "1,500"], [480, 500]),
        ("success,episodes", ["96,50", "40,50"], [48, 20]),  # more than the episodes
        ("success,episodes", ["45,50", "40,50"], [45, 40]),  # no count of 50 is 45%
        ("success,episodes", ["480,500", "96,500"], [480, 96]),
        ("success,episodes", ["96.4,500", "70,500"], [482, 350]),
        ("Success (%),episodes", ["96,500", "1,500"], [480, 5]),
        ("Success (%),episodes", ["0.96,50", "1,50"], [48, 50]),
        ("success_rate,episodes", ["96,500", '"66,7",30'], [480, 20]),
        ("SR,trials", [".5,30", "0.6666666865348816,30"], [15, 20]),
        ("successes,episodes", ["96,500", "70,500"], [96, 70]),
        ("success,episodes,success_rate", ["96,500,0.96", "70,500,0.70"], [480, 350]),
        ("success,episodes,success_rate", ["96,500,0.19", "70,500,14%"], [96, 70]),
        ("successes,episodes,success_rate", ["2,3,66.6", "1,3,n/a"], [2, 1]),
        ("successes,episodes,rate", ["2,3,20", "1,3,20"], [2, 1]),  # in hertz
    ],
)
def test_counts_percentages_and_fractions_are_told_apart(tmp_path, headings, rows, successes):
    found, _ = read_all(tmp_path, f"condition,{headings};a,{rows[0]};b,{rows[1]}")
    assert [count for count, _ in found[""].values()] == successes


@pytest.mark.parametrize("label", ["Overall", "TOTAL:", "Average", "**Avg.**", "Mean (n=2)", "All", "dim Total"])
@pytest.mark.parametrize(("more", "cells", "seed"), [("", "", UNKNOWN_SEED), (",axis,seed", ",object,0", 0)])
def test_a_summary_row_is_no_condition(tmp_path, label, more, cells, seed):
    sheet = f"condition,trials,successes{more};a,40,35{cells};total darkness,40,3{cells};{label},80,38{cells}"
    found, notes = read_all(tmp_path, sheet)
    assert found == {"": {("a", seed): (35, 40), ("total darkness", seed): (3, 40)}}
    assert "line 4 is left out as a total" in notes


def test_all_may_name_a_condition_or_every_rows_task(tmp_path):
    sheet = "task,condition,seed,successes,episodes;all,a,0,9,10;all,b,0,5,10;all,all,0,1,10"
    assert read_all(tmp_path, sheet) == ({"": {("a", 0): (9, 10), ("b", 0): (5, 10), ("all", 0): (1, 10)}}, "")


@pytest.mark.parametrize(
    ("headings", "rows", "names"),
    [
        ("Policy", ["pi0", "ACT"], ["pi0", "ACT"]),
        ("model", ["loss=total", "loss=mean"], ["loss=total", "loss=mean"]),
        ("method", ["ACT", "act"], ["ACT"]),
        ("model,checkpoint", ["ACT,10k", "ACT,20k"], ["10k", "20k"]),
        ("model,checkpoint,step", ["ACT,a,1", "pi0,b,2"], ["ACT / a", "pi0 / b"]),
        ("checkpoint", ["seed_0/best.ckpt", "seed_1/best.ckpt"], ["seed_*/best.ckpt"]),
        ("checkpoint", ["act/seed_0", "pi0/seed_1"], ["act/seed_0", "pi0/seed_1"]),
        ("checkpoint", ["seed_0", "seed_0"], ["seed_0"]),
        ("model", ["", ""], [""]),
    ],
)
def test_models_are_kept_apart(tmp_path, headings, rows, names):
    found, _ = read_all(tmp_path, f"{headings},condition,seed,successes,episodes;{rows[0]},a,0,9,10;{rows[1]},a,1,2,10")
    assert list(found) == names
    assert (found[names[0]]["a", 0], found[names[-1]]["a", 1]) == ((9, 10), (2, 10))


def test_tasks_are_summed_aloud(tmp_path):
    found, notes = read_all(tmp_path, "task,successes,episodes;lift,9,10;pour,2,10;All,11,20")
    assert found == {"": {("in_distribution", UNKNOWN_SEED): (11, 20)}}
    assert "summed over 2 tasks: lift, pour" in notes and "shares" not in notes
    _, notes = read_all(tmp_path, "task,condition,successes,episodes;lift,a,9,10;,b,90,100;pour,a,2,10;,b,2,10")
    assert "shares of the episodes differ" in notes


def test_a_setting_that_varies_is_named(tmp_path):
    _, notes = read_all(tmp_path, "condition,seed,successes,episodes,LR,notes;a,0,9,10,0.1,x;a,1,2,10,0.2,y")
    assert "lr varies (0.1, 0.2)" in notes and "notes" not in notes


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("condition,success,episodes;a,96,500;b,70,500", "line 2, a success of 96 may be 96 or 480 of the 500"),
        ("condition,success,episodes;a,0,10;b,1,10", "line 3, a success of 1 may be 1 or 10 of the 10"),
        ("condition,success %,episodes;a,0.8,500", "may be 4 or 400 of the 500"),
        ("condition,success,episodes;a,96%,100;b,1,100", "line 3, success is 1, but has a % sign in other rows"),
        ("condition,success_rate,episodes;a,0.97,10", "no whole number of 10 episodes gives 0.97"),
        ("condition,success_rate,episodes;a,120,500", "must be a percentage or a fraction"),
        ("condition,success_rate,episodes;a,0.5,0", "0 successes in 0"),
        ("condition,success_rate;a,0.5", "found no episodes"),
        ("condition,successes,episodes,success_rate;a,96,500,0.96", "success_rate is 0.96, but 96 of 500 is 19.2%"),
        ("condition,successes,episodes,success_rate;a,5,10,1", "success_rate is 1, but 5 of 10"),
        ("task,condition,seed,successes,episodes;lift,a,0,9,10;pour,a,1,2,10", "seed 0 under a lacks pour"),
        ("task,condition,successes,episodes;lift,a,9,10;pour,b,2,10", "a lacks pour"),
        ("condition,operator,successes,episodes;a,Ann,9,10;a,Bo,2,10", "differs from line 2 in operator"),
        ("condition,successes,episodes;a,9,10;b,2,10;,11,20", "line 4, b stands twice"),
        ("condition,seed,successes,episodes;a,0,9,10;b,,2,10", "line 3, the seed is empty"),
        ("model,condition,successes,episodes;,a,9,10;ACT,a,2,10", "line 2, the model is empty"),
    ],
)
def test_what_may_be_read_in_two_ways_is_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_all(tmp_path, content)


def test_a_random_sheet_gives_its_own_counts_or_is_refused_as_ambiguous(tmp_path):
    writers = ["{0}".format, "{1:.1%}".format, "{1:.3f}".format, "{2:.1f}".format, "{2:g}".format]
    refused = 0
    for rng in map(random.Random, range(200)):
        models, tasks, seeds = (rng.choice(each) for each in ([[""], "BA"], [[""], "xyz"], [[""], [0, 1]]))
        episodes, written = rng.choice([10, 20, 30, 50, 100, 500]), rng.choice(writers)
        heading = rng.choice(["success", "successes" if written is writers[0] else "success_rate"])
        rows, truth = [], {}
        for model, condition, seed in ((m, c, s) for m in models for c in ("clean", "dim") for s in seeds):
            counts = [rng.randint(episodes // 10, episodes // rng.choice([1, 5])) for _ in tasks]
            key = condition, UNKNOWN_SEED if seed == "" else seed
            truth.setdefault(model, {})[key] = sum(counts), episodes * len(tasks)
            for task, count in zip(tasks, counts, strict=True):
                success = written(count, count / episodes, 100 * count / episodes)
                rows.append({"model": model, "condition": condition, "seed": seed, "task": task, heading: success})
        rows += [rows[0] | {"condition": "Overall", heading: "12.34"}] * rng.randrange(2)
        rng.shuffle(rows)
        columns = [name for name, cell in rows[0].items() if cell != ""] + ["episodes"]
        rng.shuffle(columns)
        lines = [columns, *([str(row.get(name, episodes)) for name in columns] for row in rows)]
        sheet = ";".join(map(rng.choice(",\t|").join, lines))
        try:
            assert read_all(tmp_path, sheet)[0] == truth, sheet
        except ValueError as error:
            assert heading == "success" and "may be" in str(error), sheet
            refused += 1
    assert 0 < refused < 30


def test_a_reports_csv_and_json_read_back(tmp_path):
    for seed in range(2):
        write(tmp_path / "run", {"in_distribution": "110", "dim": "100"}, seed=seed)
    report = build_report([tmp_path / "run"], [tmp_path / "run"])
    counts = {(name, seed): (count, 3) for name, count in (("in_distribution", 2), ("dim", 1)) for seed in range(2)}
    assert read_all(tmp_path, as_json(report).replace(";", ","), "report.json") == ({"": counts}, "")
    found, notes = read_all(tmp_path, as_csv(report))
    assert (list(found.values()), notes) == ([counts], "")


def test_lerobots_results_are_summed_over_their_tasks(tmp_path):
    outcomes = [("spatial", [True, True]), ("spatial", [True, False]), ("goal", [False, False])]
    tasks = [{"task_group": group, "task_id": 0, "metrics": {"successes": ends}} for group, ends in outcomes]
    found, notes = read_all(tmp_path, json.dumps({"per_task": tasks}), "eval_info.json")
    assert found == {"": {("in_distribution", UNKNOWN_SEED): (3, 6)}}
    assert "3 tasks are summed: spatial 3/4, goal 0/2" in notes
    episodes = [{"success": seed > 0, "seed": seed} for seed in range(3)]
    found, _ = read_all(tmp_path, json.dumps({"per_episode": episodes}), "eval_info.json")
    assert found == {"": {("in_distribution", UNKNOWN_SEED): (2, 3)}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"per_task": [', "not one whole JSON document"),
        ("[1, 2]", "neither LeRobot's"),
        ('{"winner": "best.ckpt"}', "neither LeRobot's"),
        ('{"per_task": [{"task_group": "goal"}]}', "amiss.*metrics"),
        ('{"per_episode": [{"success": 0.5}]}', "true or false"),
        ('{"per_task": []}', "true or false"),
        ('{"format_version": 1, "conditions": []}', "no rows"),
    ],
)
def test_other_json_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_all(tmp_path, content, "results.json")
