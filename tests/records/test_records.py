import json
import resource
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_vla_eval.records import Episode, Evaluation, RecordWriter, read_records

FORMAT_1 = Path(__file__).with_name("format_1.jsonl")


def evaluation(step, outcome="success", run="a"):
    episodes = [
        Episode("s", "in_distribution", "none", "t", i, 'push "it"\n\u2028é', outcome, 3, "f") for i in range(3)
    ]
    return Evaluation(run, None, step, 7, {"split": "test"}, episodes)


def write(*evaluations):
    records = RecordWriter("run")
    for each in evaluations:
        records.add(each)
    return Path("run/episodes.jsonl")


def test_records_come_back_whole_and_each_line_stands_alone():
    path = write(evaluation(1), evaluation(2))
    assert read_records("run") == read_records(path) == [evaluation(1), evaluation(2)]
    line = json.loads(path.read_bytes().splitlines()[-1])
    assert (line["format_version"], line["training_seed"], line["step"], line["episode"]) == (2, 7, 2, 2)
    assert {"torch", "mujoco", "lightning", "lightning-vla-eval"} <= line["versions"].keys()


def test_a_stored_file_of_format_1_opens():
    (stored,) = read_records(FORMAT_1)
    assert (stored.step, stored.training_seed, stored.protocol["split"]) == (3500, 0, "test")
    assert [(e.condition, e.outcome) for e in stored.episodes] == [
        ("in_distribution", "success"),
        ("synonym", "timeout"),
    ]


def test_an_evaluation_made_again_replaces_its_own_records_and_no_others():
    write(evaluation(1), evaluation(2), evaluation(2, run="b"))
    write(evaluation(2, "timeout"))
    assert read_records("run") == [evaluation(1), evaluation(2, run="b"), evaluation(2, "timeout")]


@pytest.mark.filterwarnings("ignore:.*is left out")
def test_a_kill_at_any_point_of_a_write_loses_nothing_earlier_and_a_resume_doubles_nothing():
    start = write(evaluation(1)).stat().st_size
    path = write(evaluation(2))
    whole = path.read_bytes()
    line_ends = [index for index in range(start, len(whole) - 1) if whole[index] == ord("\n")]
    for cut in [*range(start, len(whole) - 1, 97), *line_ends, *(end + 1 for end in line_ends)]:
        path.write_bytes(whole[:cut])
        assert read_records(path) == [evaluation(1)]
        write(evaluation(3), evaluation(2))
        assert read_records(path) == [evaluation(1), evaluation(3), evaluation(2)]


def test_a_write_that_runs_out_of_space_can_be_repeated():
    records = RecordWriter("run")
    records.add(evaluation(1))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/episodes.jsonl").stat().st_size + 700, limits[1]))
    try:
        for _ in range(2):
            with pytest.raises(OSError, match="too large"):
                records.add(evaluation(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    records.add(evaluation(2))
    assert read_records("run") == [evaluation(1), evaluation(2)]
    assert list(Path("run").iterdir()) == [Path("run/episodes.jsonl")]


def test_a_damaged_line_does_not_stop_later_records_and_is_kept():
    path = write(evaluation(1))
    path.write_bytes(b"\0\0garbage\n" + path.read_bytes())
    write(evaluation(2), replace(evaluation(1), training_seed=8))
    first, rest = path.read_bytes().split(b"\n", 1)
    path.write_bytes(rest)
    assert first == b"\0\0garbage" and [stored.training_seed for stored in read_records(path)] == [7, 8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nonsense", "line 4, is not JSON"),
        ('{"format_version": 3}', "got version 3"),
        ('{"format_version": 1}', "lacks suite"),
    ],
)
def test_a_bad_line_is_named(line, message):
    path = write(evaluation(1))
    path.write_text(f"{path.read_text()}{line}\n")
    with pytest.raises(ValueError, match=message):
        read_records(path)
