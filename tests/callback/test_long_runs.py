"""Nothing is lost, and nothing grows."""

import gc
import tracemalloc
from pathlib import Path

import psutil
import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

from lightning_vla_eval import VLAEvalCallback, read_records
from lightning_vla_eval.records import read_scores
from lightning_vla_eval.report import tensorboard
from tests.toys import Demos, Stream, held_out, loader, make_trainer, run_python, seeded, slider, worker_processes

EVERY_STEP = {"val_check_interval": 1, "check_val_every_n_epoch": None}


@pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Experiment logs directory")
def test_a_resume_neither_loses_nor_doubles_records():
    def train(steps, resume=None):
        callbacks = VLAEvalCallback(rollouts=slider()), ModelCheckpoint("saved", "{step}", save_top_k=-1)
        trainer = make_trainer(*callbacks, max_steps=steps, logger=CSVLogger(".", version=0), **EVERY_STEP)
        trainer.fit(seeded(seed=0 if resume else 7), loader(), held_out(), ckpt_path=resume)
        return trainer.log_dir

    path = Path(train(4), "episodes.jsonl")
    path.write_bytes(path.read_bytes()[:-900])  # killed while writing step 4
    folder = train(6, resume="saved/step=2.ckpt")
    stored = read_records(folder)
    assert sorted(each.step for each in stored) == [each.step for each in read_scores(folder)] == [1, 2, 3, 4, 5, 6]
    assert len({(each.run, each.training_seed) for each in stored}) == 1 and stored[-1].training_seed == 7
    assert [each.step for each in read_records(folder, replaced=True)].count(3) == 2


def test_another_run_in_the_same_folder_replaces_nothing():
    for _ in range(2):
        make_trainer(VLAEvalCallback(rollouts=slider())).fit(seeded(), loader())
    assert [each.step for each in read_records(".")] == [3, 6, 3, 6]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_a_warning_and_the_records_follow_once_there_is_room(monkeypatch):
    is_full, real_open = [True], Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        is_stuck = is_full and path.name == "episodes.jsonl" and "a" in mode
        return real_open(Path("/dev/full") if is_stuck else path, mode, *arguments, **options)

    class MakeRoom(Callback):
        def on_validation_end(self, trainer, module):
            is_full.clear()

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.warns(UserWarning, match="could not write its records.*No space left"):
        make_trainer(VLAEvalCallback(rollouts=slider()), MakeRoom()).fit(seeded(), loader())
    assert [each.step for each in read_records(".")] == [3, 6]


def test_a_failed_plot_costs_a_warning(monkeypatch):
    monkeypatch.setattr(tensorboard, "picture", lambda figure: 1 / 0)
    trainer = make_trainer(VLAEvalCallback(rollouts=slider()), logger=TensorBoardLogger("."))
    with pytest.warns(UserWarning, match="could not plot.*ZeroDivisionError"):
        trainer.fit(seeded(), loader(), held_out())
    assert trainer.global_step == 6 and list(Path(trainer.log_dir).glob("clips/*/*.gif"))


def test_memory_processes_and_handles_stay_flat_over_200_evaluations():
    # In a process of its own: what other tests left behind may be freed or touched while it measures.
    run_python("-c", "from tests.callback.test_long_runs import check_flatness; check_flatness()")


def check_flatness():
    seen = []

    class Measure(Callback):
        def on_validation_end(self, trainer, module):
            if trainer.global_step in (40, 200):
                gc.collect()
                (worker,) = worker_processes()
                me = psutil.Process()
                seen.append(
                    (
                        (worker.pid, me.num_fds(), worker.num_fds()),
                        me.memory_info().rss,
                        worker.memory_info().rss,
                        len(gc.get_objects()),
                    )
                )

    callbacks = (
        VLAEvalCallback(rollouts=slider(workers=1, episodes=2)),
        Measure(),
        ModelCheckpoint(monitor="rollout/score", mode="max"),
    )
    make_trainer(*callbacks, max_steps=200, **EVERY_STEP).fit(seeded(), loader(), held_out(4))
    (handles, memory, worker_memory, objects), later = seen
    assert later[0] == handles
    assert later[1] - memory < 4e6
    assert later[2] - worker_memory < 1e6
    assert later[3] - objects < 500
    assert not worker_processes()


@pytest.mark.parametrize("wrap", [lambda data: data, Stream])
def test_memory_does_not_grow_with_the_held_out_set(wrap):
    class Frames(Demos):
        """Each item holds 40 kB that tracemalloc sees."""

        def __getitem__(self, index):
            return super().__getitem__(index) | {"frame": "x" * (40_000 + index)}

    def peak(size):
        trainer, data = make_trainer(VLAEvalCallback(max_examples=None)), DataLoader(wrap(Frames(size)), 20)
        tracemalloc.start()
        trainer.validate(seeded(), data, verbose=False)
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    small = peak(100)
    assert peak(1000) < small + 1e6
