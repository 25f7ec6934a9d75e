"""Makes the files in this folder anew with the release that stored format 1: ``python tests/format_1/make.py``.

The release is unpacked from git, and only ``parts.py`` and ``tests/slider.py`` come from the working tree. The commands
run in this folder, so the stored paths are relative to it. Two things are changed afterwards: this folder's prefix is
taken off the absolute paths in text files, and TensorBoard's event files, named after the machine, are removed.
"""

import contextlib
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import yaml

RELEASE = "758c37d"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDERS = ("logs", "evaluated", "interrupted", "selected", "watched")
PARTS = "tests.format_1.parts"


def write_config(file, folder, callbacks):
    trainer = {
        "max_steps": 12,
        "accelerator": "cpu",
        "log_every_n_steps": 4,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": ".", **folder}},
        "callbacks": [{"class_path": name, "init_args": arguments} for name, arguments in callbacks],
    }
    parts = {"model": {"class_path": f"{PARTS}.Model"}, "data": {"class_path": f"{PARTS}.Data"}}
    file.write_text(yaml.safe_dump({"seed_everything": 7, **parts, "trainer": trainer}))
    return file


def run(command):
    from lightning_vla_eval.cli.main import main

    sys.argv[1:] = shlex.split(command)
    main()


@contextlib.contextmanager
def ctrl_c(owner, method, after):
    """Interrupt a command once a method has been called so many times."""
    original, calls = getattr(owner, method), itertools.count()

    def counted(*arguments):
        if next(calls) == after:
            raise KeyboardInterrupt
        return original(*arguments)

    with mock.patch.object(owner, method, counted), contextlib.suppress(KeyboardInterrupt, SystemExit):
        yield


def make(scratch):
    from tests.format_1.parts import Model
    from tests.slider import SliderEnvironment

    rollouts = {"suite": {"class_path": f"{PARTS}.Track"}, "episodes": 4, "workers": 0}
    every_epoch = {"filename": "{step}", "save_top_k": -1}
    callbacks = [
        ("lightning_vla_eval.VLAEvalCallback", {"rollouts": rollouts}),
        ("ModelCheckpoint", every_epoch | {"monitor": "val/energy_score"}),
        ("ModelCheckpoint", {"filename": "weights", "save_weights_only": True}),
    ]
    config = write_config(scratch / "with.yaml", {"name": "logs"}, callbacks)
    run(f"fit --config {config}")
    # The same config, rolled back to step 4 and stopped after step 9.
    with ctrl_c(Model, "training_step", after=5):
        run(f"fit --config {config} --ckpt_path logs/version_0/checkpoints/step=4.ckpt")

    run("evaluate logs/version_0/checkpoints/step=8.ckpt --episodes 6 --output evaluated")
    with ctrl_c(SliderEnvironment, "reset", after=10):
        run("evaluate logs/version_0/checkpoints/step=8.ckpt --episodes 6 --output interrupted")
    steps = " ".join(f"logs/version_0/checkpoints/step={step}.ckpt" for step in (4, 8, 12))
    run(f"select {steps} --budget 4 --episodes 6 --output selected")

    config = write_config(
        scratch / "without.yaml", {"name": "", "version": "watched"}, [("ModelCheckpoint", every_epoch)]
    )
    run(f"fit --config {config}")
    run(f"watch watched --suite {PARTS}.Track --episodes 4 --workers 0 --monitor val/energy_score --patience 0")

    run("report logs/version_0 --output report.json")


def tidy():
    for file in [*(file for folder in FOLDERS for file in (HERE / folder).rglob("*")), HERE / "report.json"]:
        if file.name.startswith("events.out.tfevents"):
            file.unlink()
        elif file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_text(file.read_text().replace(f"{HERE}/", ""))


if __name__ == "__main__":
    os.chdir(HERE)
    for folder in FOLDERS:
        shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", RELEASE, "lightning_vla_eval"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        sys.path[:0] = [scratch, str(ROOT)]
        make(Path(scratch))
        assert sys.modules["lightning_vla_eval"].__file__.startswith(scratch)
    tidy()
