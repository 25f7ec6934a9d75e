"""Run by test_ddp.py, as one process and as three: stores each case's results on each rank."""

import json
import os
import warnings
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from lightning_vla_eval import EnergyScore, Evaluator, SamplerPolicy, VLAEvalCallback, read_records
from lightning_vla_eval.policy.checkpoints import load_checkpoint
from tests.slider import Slider
from tests.toys import CHUNK, Demos, Episodes, Flow, Stream, held_out, loader, make_trainer, scores, seeded, slider

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DDP = {"strategy": "ddp", "devices": SIZE} if SIZE > 1 else {}
DEMOS = Demos(11, seed=1)


class WithLoop(Flow):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def validation_step(self, batch, batch_idx):
        pass


class WithoutBuffers(WithLoop):
    """DDP's own buffer broadcast would wait for a rank that has no batch."""

    def __init__(self):
        super().__init__()
        self.frozen, self.body = torch.nn.Linear(3, 8), torch.nn.Identity()


def shard(*parts):
    return parts[RANK] if SIZE > 1 else [index for part in parts for index in part]


def own_noise(module):
    return SamplerPolicy(lambda context: context[:, :4, None] + torch.randn(len(context), *CHUNK), encode=module.encode)


def validate(kind, data, **options):
    trainer = make_trainer(
        VLAEvalCallback(**options), **DDP, use_distributed_sampler=not isinstance(data.dataset, Subset)
    )
    return scores(trainer.validate(seeded(kind), data, verbose=False)[0])


def own_files():
    """Indices mean nothing across ranks here, so neither does noise by index: the policy has none."""
    rows = shard([0, 1, 2], [3, 4, 5], [6, 7, 8])
    data = DataLoader(TensorDataset(DEMOS.states[rows], DEMOS.actions[rows]), 2)
    return validate(Flow, data, policy=lambda _: SamplerPolicy(lambda x: x[:, :1, None].expand(-1, *CHUNK)))


def rollouts():
    suite = Slider()
    suite.notes = []
    metrics = validate(Flow, held_out(), rollouts=slider(suite, episodes=7))
    Path(f"played{SIZE}.{RANK}").write_text(str(len({key for _, key, *_ in suite.notes})))
    return metrics


def fit():
    """The best checkpoint's score, and what a fresh evaluation gives it."""
    best, logger = ModelCheckpoint(monitor="val/energy_score"), TensorBoardLogger(f"fit{SIZE}", version=0)
    trainer = make_trainer(VLAEvalCallback(rollouts=slider(workers=1)), best, logger=logger, **DDP)
    trainer.fit(seeded(), loader(24), held_out())
    module = Flow()
    module.load_state_dict(load_checkpoint(best.best_model_path)["state_dict"])
    again = make_trainer(VLAEvalCallback(), **DDP).validate(module, held_out(), verbose=False)[0]
    plain = make_trainer(**DDP)
    plain.fit(seeded(), loader(24))
    ours, theirs = (each.lightning_module.state_dict().values() for each in (trainer, plain))
    return {
        "score error": abs(best.best_model_score.item() - again["val/energy_score"]),
        "records": sum(len(each.episodes) for each in read_records(logger.log_dir)),
        "untouched": float(all(map(torch.equal, ours, theirs))),
    }


def metric_class():
    torch.manual_seed(0)
    samples, target, rows, metric = (
        torch.randn(7, 4, 3),
        torch.randn(7, 3),
        shard([0, 1, 2, 3, 4], [5, 6], []),
        EnergyScore(),
    )
    if rows:
        metric.update(samples[rows], target[rows])
    return {"score": metric.compute().item()}


def one_rank_raises():
    def sample(observation):
        if RANK == SIZE - 1:
            raise MemoryError("no room")
        return torch.ones(len(observation["task"]), *CHUNK)

    try:
        validate(Flow, held_out(), policy=lambda _: SamplerPolicy(sample), rollouts=slider(), max_examples=0)
    except Exception as error:
        return {"told": float("no room" in str(error))}


class OpensOnFirstUse(Demos):
    """As h5py files and video decoders do. Workers that are forked afterwards would share the handle."""

    was_opened_here = False

    def __getitem__(self, index):
        OpensOnFirstUse.was_opened_here = True
        return super().__getitem__(index)


def lazy_file():
    training, held = (
        DataLoader(Subset(OpensOnFirstUse(18), rows), 2, num_workers=1) for rows in (range(12), range(12, 18))
    )
    make_trainer(VLAEvalCallback(dataloader=held), max_epochs=1, **DDP).fit(seeded(), training)
    assert not OpensOnFirstUse.was_opened_here
    return {}


def whole_episodes(data, max_examples):
    with Evaluator(dataloader=DataLoader(data, 7), max_examples=max_examples) as evaluator:
        result = evaluator.evaluate(seeded().configure_eval_policy())
    detail = result.details[""]
    traced = {f"trace {trace.episode}": float(trace.samples.sum() + trace.frames.sum()) for trace in detail.traces}
    by_episode = dict(enumerate(detail.by_episode["robust_action_error"]))
    assert len(traced) == 2 and "val/start_rate" in result.metrics
    return scores(result.metrics) | traced | by_episode | {"examples": int(detail.examples[:5], 16)}


UNEVEN = range(7), range(7, 11), []
CASES = {
    "padded sampler": lambda: validate(WithLoop, DataLoader(DEMOS, 2)),
    "capped": lambda: validate(WithLoop, DataLoader(DEMOS, 2), max_examples=5),
    "fewer examples than ranks": lambda: validate(Flow, held_out(2)),
    "the user's sampler": lambda: validate(WithLoop, DataLoader(DEMOS, 2, sampler=SubsetRandomSampler([9, 2, 4, 7]))),
    "own noise": lambda: validate(WithLoop, DataLoader(DEMOS, 2), policy=own_noise),
    "uneven streams": lambda: validate(WithoutBuffers, DataLoader(Stream(DEMOS, shard(*UNEVEN)), 2)),
    "capped streams": lambda: validate(Flow, DataLoader(Stream(DEMOS, shard(*UNEVEN)), 2), max_examples=5),
    "one stream on every rank": lambda: validate(Flow, DataLoader(Stream(DEMOS), 2), max_examples=8),
    "a data set split by hand": lambda: validate(WithoutBuffers, DataLoader(Subset(DEMOS, shard(*UNEVEN)), 2)),
    "equal parts split by hand": lambda: validate(Flow, DataLoader(Subset(DEMOS, shard([0, 1], [2, 3], [4, 5])), 2)),
    "a file for each rank": own_files,
    "whole episodes": lambda: whole_episodes(Episodes(), 50),
    "whole episodes of a stream": lambda: whole_episodes(Stream(Episodes()), None),
    "rollouts": rollouts,
    "fit": fit,
    "a dataset that opens its file on first use": lazy_file,
    "metric class": metric_class,
    "one rank raises": one_rank_raises,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    Path(f"results{SIZE}.{RANK}").write_text(json.dumps({name: case() for name, case in CASES.items()}))
