"""Real sharded models on three gloo processes, against one process with the saved weights."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch.utils.data import DataLoader

from lightning_vla_eval import read_records
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from tests.callback.fsdp_cases import (
    DECODERS,
    FEWER_THAN_RANKS,
    FITS,
    GATHERED_DECODERS,
    Sharded,
    callback,
    whole_episodes,
)
from tests.toys import Demos, Stream, make_trainer, rank_environments, run_together, scores

SIZE = 3

pytestmark = pytest.mark.skipif(Version(torch.__version__) < Version("2.6"), reason="FSDP on a CPU needs torch 2.6")


def alone(module, **options):
    evaluator = callback(**options)
    return scores(make_trainer(evaluator).validate(module, verbose=False)[0]), evaluator.last_evaluation


def test_a_sharded_model_gets_the_single_process_answer_and_trains_the_same():
    run_together("-m", "tests.callback.fsdp_cases", environments=rank_environments(SIZE))
    results, *others = (json.loads(Path(f"results.{rank}").read_text()) for rank in range(SIZE))

    for name in FITS:
        assert all(other[name] == results[name] for other in others), f"{name}: the ranks' calls or scores differ"
        assert results[name]["is untouched"], name
        module, checkpoint = Sharded(), load_checkpoint(Path(name) / "best.ckpt")
        module.load_state_dict(checkpoint["state_dict"])
        (expected, evaluation), step = alone(module), checkpoint["global_step"]
        tolerance = {"abs": 0.05} if "half" in name else {"rel": 1e-5}
        assert results[name]["metrics"][str(step)] == pytest.approx(expected, **tolerance), name
        recorded = {each.step: each for each in read_records(Path(name) / "lightning_logs" / "version_0")}
        # Other batches round differently.
        played = [replace(each, progress=pytest.approx(each.progress, abs=1e-5)) for each in evaluation.episodes]
        assert "half" in name or recorded[step].episodes == played, name

    expected, _ = alone(Sharded(), dataloader=DataLoader(Stream(Demos(11)), 2), **FEWER_THAN_RANKS)
    traced, _ = alone(Sharded(), **whole_episodes())
    usual, _ = alone(Sharded())
    for each in (results, *others):
        for name in DECODERS:
            assert "Decode a fixed number of steps" in each[name], name
        for name in GATHERED_DECODERS:
            assert each[name] == pytest.approx(usual, rel=1e-5), name
        assert each["whole episodes"] == pytest.approx(traced, rel=1e-5) and "val/start_rate" in traced
        assert each["idle ranks"] == pytest.approx(expected, rel=1e-5)
        assert "the renderer fell over" in each["broken simulator"]
        assert "tensor_parallel_size=1" in each["tensors"]


def test_an_error_inside_the_model_on_one_rank_ends_them_all():
    outputs = run_together("-m", "tests.callback.fsdp_cases", "break", environments=rank_environments(2), succeed=False)
    assert "MemoryError: no room" in outputs[1]
