import json
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_vla_eval.cli.main import main
from tests.analysis.records import write

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "published_minivla.csv"
COUNTS = "condition,axis,seed,successes,episodes\nclean,base,0,98,100\ndim,lighting,0,2,100\n"


def as_json(capsys, *arguments):
    main(["report", *map(str, arguments)])
    return json.loads(capsys.readouterr().out)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="The published MiniVLA counts are not part of the repository.")
def test_the_published_counts_give_the_published_gaps(capsys):
    gaps = [round(row["gap"], 3) for row in as_json(capsys, PUBLISHED, "--json")["conditions"][1:]]
    assert gaps == [-0.130, -0.763, -0.130, -0.043, -0.407, -0.323, -0.183, -0.120, -0.063, -0.283]


def test_json_gives_each_seeds_rate_and_wilson_bounds(tmp_path, capsys):
    (tmp_path / "counts.csv").write_text(COUNTS)
    document = as_json(capsys, "--json", tmp_path / "counts.csv", "--reference", "Clean")
    row = document["conditions"][1]
    assert (row["condition"], row["axis"], row["mean"], row["gap"]) == ("dim", "lighting", 0.02, pytest.approx(-0.96))
    assert [round(row["seeds"][0][key], 4) for key in ("seed", "rate", "low", "high")] == [0, 0.02, 0.0055, 0.07]
    assert document["single_seed"]


def test_paths_and_ids_that_look_like_other_values_stay_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = ["1.0", "null", "a: [b] é"]
    for seed, folder in enumerate(folders):
        write(tmp_path / folder, seed=seed, run=f"123e{seed}")
    document = as_json(capsys, *folders, "--against", *folders, "--json")
    assert [seed["gap"] for seed in document["comparison"]["conditions"][0]["seeds"]] == [0, 0, 0]
    assert as_json(capsys, ".", "--run", "123e1", "--json")["evaluations"][0]["seed"] == 1


def test_two_steps_of_one_run_are_compared(tmp_path, capsys):
    write(tmp_path, {"in_distribution": "1000"}, step=100)
    write(tmp_path, {"in_distribution": "1110"}, step=200)
    assert as_json(capsys, tmp_path, "--against_step", 100, "--json")["comparison"]["conditions"][0]["gap"] == 0.5


def test_a_fresh_process_writes_every_format_prints_only_json_and_loads_no_torch(tmp_path):
    write(tmp_path / "run")
    script = "import sys; from lightning_vla_eval.cli.main import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "report", tmp_path / "run", "--output", tmp_path / "out", "--json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert json.loads(printed) == json.loads((tmp_path / "out" / "report.json").read_text())
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".html", ".md", ".tex", ".csv", ".json"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "no file or folder nowhere"),
        (["empty"], "holds no episodes.jsonl"),
        (["counts.csv"], "--reference: clean, dim"),
        (["counts.csv", "--step", "5"], "no step"),
        (["counts.csv", "--reference", "clean", "--output", "counts.csv"], "would overwrite"),
        (["run", "--output", "report.pdf"], "ends in .html"),
        (["run", "--output", "counts.csv/report.md"], "counts.csv"),
        (["run", "--name", "ema"], "No record has the name 'ema'"),
        (["text.jsonl"], "line 1, is not JSON"),
        (["outcome.jsonl"], "outcome won"),
        (["step.jsonl"], "step is '100'"),
    ],
)
def test_bad_input_ends_in_one_line_that_names_the_cause(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write("run")
    records = Path("run/episodes.jsonl").read_text()
    Path("empty").mkdir()
    Path("counts.csv").write_text(COUNTS)
    Path("text.jsonl").write_text(COUNTS)
    Path("outcome.jsonl").write_text(records.replace('"success"', '"won"'))
    Path("step.jsonl").write_text(records.replace('"step": 100', '"step": "100"'))
    with pytest.raises(SystemExit) as stop:
        main(["report", *arguments])
    assert cause in stop.value.code and "\n" not in stop.value.code
    assert not capsys.readouterr().out
    assert Path("counts.csv").read_text() == COUNTS


def test_an_error_in_other_code_keeps_its_traceback(monkeypatch):
    def fail(*arguments):
        raise ValueError("the user's own")

    monkeypatch.setattr("lightning_vla_eval.cli.report.build_reports", fail)
    with pytest.raises(ValueError, match="user's own"):
        main(["report", "."])
