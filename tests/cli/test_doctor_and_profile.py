import re
from types import SimpleNamespace

import pytest
import torch

from lightning_vla_eval import Rollouts, SamplerPolicy
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.evaluation.rollout import profiling
from lightning_vla_eval.suites import Tabletop
from lightning_vla_eval.suites.libero import install
from tests.study.runs import save_counter, write_config


def test_the_doctor_says_how_to_mend_a_suite_and_fails_only_where_it_is_required(monkeypatch, capsys):
    monkeypatch.setattr(install, "find_spec", lambda name: None)
    main(["doctor"])
    output = capsys.readouterr().out
    assert re.search(r"^ok +tabletop +a worker started", output, re.MULTILINE)
    assert re.search(r"^NO +libero: package .*pip install", output, re.MULTILINE)
    with pytest.raises(SystemExit, match="not working: libero"):
        main(["doctor", "--require", "libero"])


def test_each_second_goes_to_the_part_that_spent_it(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(profiling, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds, function):
        def call(*arguments):
            clock.now += seconds
            return function(*arguments)

        return call

    class Slow(Tabletop):
        def make_env(self):
            env = super().make_env()
            env.reset, env.observe, env.step = taking(100, env.reset), taking(3, env.observe), taking(1, env.step)
            return env

    policy = SamplerPolicy(taking(7, lambda observation: torch.zeros(1, 10, 2)))
    found = profiling.profile_loop(Rollouts(Slow(), execute=10), policy, steps=240)
    assert [part.each for part in (found.reset, found.observation, found.step, found.policy)] == [100, 3, 1, 7]
    assert (found.reset.calls, found.step.calls, found.hertz) == (2, 240, 0.5)


def test_a_policy_that_never_lets_a_step_run_is_refused():
    with pytest.raises(ValueError, match="non-finite"):
        profiling.profile_loop(Rollouts(Tabletop()), SamplerPolicy(lambda _: torch.full((1, 4, 2), torch.nan)))


def test_profile_prints_each_part_and_the_rate(capsys):
    main(["profile", "--suite", "Tabletop", "--execute", "2", "--steps", "20"])
    output = capsys.readouterr().out
    assert re.search(r"observation\W+11\W.*control step\W+20\W.*policy \(idle\)\W+10\W", output, re.DOTALL)
    assert re.search(r"Loop: [\d.]+ Hz with 2 actions", output)


def test_profile_times_a_checkpoint_on_its_own_suite(capsys):
    main(["profile", "--checkpoint", str(save_counter("run/a.ckpt", 3, 0)), "--config", write_config()])
    output = capsys.readouterr().out
    assert "policy" in output
    assert "idle" not in output
    assert "tabletop" not in output
