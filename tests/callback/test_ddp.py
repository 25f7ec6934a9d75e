"""Real gloo processes, on loopback, against one process."""

import json
from pathlib import Path

import pytest

from tests.toys import rank_environments, run_together

SIZE = 3


def test_ddp_gives_the_single_process_answer():
    run_together("-m", "tests.callback.ddp_cases", environments=[{}, *rank_environments(SIZE)])
    alone = json.loads(Path("results1.0").read_text())
    assert alone["fit"] == pytest.approx({"score error": 0, "records": 36, "untouched": 1}, abs=1e-6)
    for rank in range(SIZE):
        for name, results in json.loads(Path(f"results{SIZE}.{rank}").read_text()).items():
            assert results == pytest.approx(alone[name], rel=1e-5, abs=1e-6), f"{name}, on rank {rank}"
        assert Path(f"played{SIZE}.{rank}").read_text() == "7"
    assert len(list(Path(f"fit{SIZE}").glob("**/events.*"))) == 1
