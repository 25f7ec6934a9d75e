"""``evaluate`` and ``select`` under real launchers, against one process."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from lightning_vla_eval import read_records
from lightning_vla_eval.cli.main import main
from lightning_vla_eval.records import read_scores
from lightning_vla_eval.study.cluster import detect_cluster
from tests.study.runs import fit
from tests.toys import ROOT, free_port, run_python, run_together, wait_for

COMMAND = ("-m", "lightning_vla_eval")
TORCHRUN = ("-m", "torch.distributed.run")


def chaotic(run):
    """Options for a policy under which any change in a last bit shows in the records."""
    return "--config", str(run / "config.yaml"), "--load", "tests.study.runs.load_chaotic"


def srun_environments(size):
    job = {"SLURM_NTASKS": str(size), "SLURM_STEP_NUM_TASKS": str(size), "MASTER_PORT": str(free_port())}
    return [job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(size)]


def test_evaluate_under_torchrun_gives_the_single_process_records(tmp_path):
    arguments = "evaluate", str(run := fit(tmp_path)), *chaotic(run), "--episodes", "7", "--output"
    main([*arguments, "alone"])
    output = run_python(*TORCHRUN, "--nproc-per-node", 3, "--master-port", free_port(), *COMMAND, *arguments, "shared")

    assert read_records("shared") == read_records("alone")
    for ours, theirs in zip(read_scores("shared"), read_scores("alone"), strict=True):
        assert ours.scores == pytest.approx(theirs.scores, rel=1e-9)
    assert {len(file.read_text().splitlines()) for file in Path("shared/progress").iterdir()} == {1 + 7}
    assert output.count("Records go to") == output.count("For a page") == 1


def test_select_under_slurm_picks_the_same_winner_by_the_same_episodes(tmp_path):
    arguments = "select", str(run := fit(tmp_path)), *chaotic(run), "--budget", "5", "--output"
    main([*arguments, "alone"])
    first, second = run_together(*COMMAND, *arguments, "shared", environments=srun_environments(2))

    assert Path("shared/selection.json").read_text() == Path("alone/selection.json").read_text()
    assert read_records("shared") == read_records("alone")
    assert "Best checkpoint" in first and "Best checkpoint" not in second


def test_ranks_that_find_different_checkpoints_are_refused(tmp_path):
    run = fit(tmp_path)
    shutil.copytree(run, "copy")
    next(Path("copy/checkpoints").glob("*step=4*")).unlink()
    source = "import os; from lightning_vla_eval.cli.main import main; main(['evaluate', os.environ['RUN']])"
    environments = [each | {"RUN": path} for each, path in zip(srun_environments(2), (str(run), "copy"), strict=True)]
    for output in run_together("-c", source, environments=environments, succeed=False):
        assert "Ranks 0 and 1 were given different work" in output
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("variables", "is_team"),
    [
        ({"SLURM_NTASKS": "4"}, True),
        ({"SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "interactive"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "interactive", "SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}, False),
    ],
)
def test_only_tasks_that_srun_started_wait_for_each_other(monkeypatch, variables, is_team):
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_PROCID": "0"} | variables)
    assert bool(detect_cluster()) == is_team


@contextmanager
def two_hosts():
    """Two network namespaces, with a cable between them."""
    names = [f"vla{os.getpid()}{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        commands = [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for number, name in enumerate(names, start=1):
            commands += [f"-n {name} address add 10.99.0.{number}/24 dev cable"]
            commands += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()


@contextmanager
def on_both(hosts, *arguments):
    """A torchrun on each host, in a working folder of its own: they share no disk for their output."""
    with ExitStack() as stack:
        nodes = []
        for rank, host in enumerate(hosts):
            Path(f"node{rank}").mkdir(exist_ok=True)
            launch = f"--nnodes 2 --node-rank {rank} --master-addr 10.99.0.1 --local-addr 10.99.0.{rank + 1}".split()
            command = ["ip", "netns", "exec", host, sys.executable, *TORCHRUN, *launch, *COMMAND, *arguments]
            environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "cable"}
            log = stack.enter_context(Path(f"node{rank}.log").open("w"))
            nodes.append(psutil.Popen(command, cwd=f"node{rank}", env=environment, stdout=log, stderr=log))
            stack.callback(kill, nodes[-1])
        yield nodes


def played_on(node):
    return sum(file.read_text().count("\n") - 1 for file in Path(node).glob("out/progress/*"))


def test_two_nodes_lose_one_and_resume_to_the_single_process_records(tmp_path):
    checkpoint = next(((run := fit(tmp_path)) / "checkpoints").glob("*step=8*"))
    arguments = "evaluate", str(checkpoint), *chaotic(run), "--episodes", "600", "--output", "out"
    with two_hosts() as hosts:
        with on_both(hosts, *arguments) as (first, second):
            wait_for(lambda: played_on("node1") >= 50 or second.poll() is not None)
            kill(second)
            assert first.wait(120) != 0
        assert "repeat the command to go on" in Path("node0.log").read_text()
        kept = played_on("node0") + played_on("node1")
        assert 50 < kept < 1800 and not Path("node0/out/episodes.jsonl").exists()

        with on_both(hosts, *arguments) as nodes:
            assert [node.wait(120) for node in nodes] == [0, 0], Path("node0.log").read_text()
    assert f"(reused: {kept} episodes were played earlier)" in Path("node0.log").read_text()
    assert played_on("node0") + played_on("node1") == 1800
    main(arguments)
    assert read_records("node0/out") == read_records("out")
    assert len({json.loads(line)["outcome"] for line in Path("out/episodes.jsonl").read_text().splitlines()}) > 1
