import re
from pathlib import Path

import numpy as np
import pytest

from lightning_vla_eval import read_records
from lightning_vla_eval.cli.main import main
from tests.servers import Die, actions, serving
from tests.study.runs import Watched, callback, write_config
from tests.toys import CHUNK

KEY = "sesame-123"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def noisy(_):
    return actions(np.random.default_rng().uniform(0.9, 1, CHUNK))


def dying(request):
    if len(Watched.started) > 16:
        raise Die
    return noisy(request)


def only_the_state(row):
    return {"state": row["observation.state"]}


def never_called(module):
    raise AssertionError("The config's policy is for its own model.")


def test_a_dead_server_costs_no_finished_episode_and_only_named_weights_are_resumed(capsys, monkeypatch):
    def evaluate(answer, *options, metadata=None):
        with serving(answer, metadata) as server:
            played = ["--suite", "tests.study.runs.Watched", "--episodes", "8", "--workers", "0", "--output", "out"]
            main(["evaluate", server.url, *played, *options])
        assert server.keys == {f"Api-Key {KEY}"}
        return capsys.readouterr().out

    monkeypatch.setenv("LIGHTNING_VLA_EVAL_API_KEY", KEY)
    with pytest.raises(SystemExit, match=r"evaluate: The policy server at ws://\S+ closed the connection"):
        evaluate(dying)
    name = re.search(r"--weights (\S+)", capsys.readouterr().out)[1]
    (progress,) = Path("out/progress").iterdir()
    finished = len(progress.read_text().splitlines()) - 1
    assert 0 < finished < 24

    printed = evaluate(noisy, "--weights", name)
    assert f"{name}: 8/8 in distribution (reused: {finished} episodes" in printed
    (record,) = read_records("out")
    assert len(record.episodes) == 24
    assert "reused" not in evaluate(noisy) + evaluate(noisy, "--weights", name, metadata={"step": 2})
    assert KEY not in printed
    assert not any(KEY.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())
    main(["report", "out", "--step", "0"])
    assert name in capsys.readouterr().out


def test_a_config_gives_a_server_its_held_out_data(capsys):
    settings = callback(policy="tests.study.test_served.never_called")
    config = write_config(callbacks=[settings], data={"class_path": "tests.study.runs.Split"})
    with serving(noisy) as one, serving(noisy) as other:
        inputs = "tests.study.test_served.only_the_state"
        main(["evaluate", one.url, other.url, "--config", config, "--episodes", "0", "--inputs", inputs])
    assert "val/energy_score" in capsys.readouterr().out
    assert len(one.requests + other.requests) == 8 * 8 and list(other.requests[0]) == ["state"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ws://127.0.0.1:1", "a.ckpt"], "not both"),
        (["ws://127.0.0.1:1", "--load", "a.b"], "cannot go with a server"),
        (["a.ckpt", "--weights", "a"], "--weights is for a policy server"),
    ],
)
def test_options_for_checkpoints_and_for_servers_do_not_mix(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["evaluate", *arguments])
