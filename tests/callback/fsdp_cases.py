"""Run by test_fsdp.py on three ranks: trains a model that is sharded in several ways, and stores what each rank saw."""

import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed import fsdp
from torch.utils.data import DataLoader

from lightning_vla_eval import FlowPolicy, VLAEvalCallback
from tests.slider import Slider
from tests.toys import CHUNK, Demos, Episodes, History, Stream, held_out, loader, make_trainer, scores, slider

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Block(nn.Linear):
    calls, fails_at = 0, None

    def forward(self, x):
        Block.calls += 1
        if Block.calls == Block.fails_at:
            raise MemoryError("no room")
        return super().forward(x).tanh()


class Network(nn.Module):
    """The policy reaches `stem` and `head` by other methods than forward."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(3, 8), nn.Sequential(Block(8, 8), Block(8, 8)), nn.Linear(13, 4)

    def encode(self, observation):
        return self.blocks(self.stem(observation.pop("observation.state")))

    def velocity(self, context, x, t):
        return self.head(torch.cat([context, x.flatten(1), t[:, None]], dim=1)).view_as(x)

    def forward(self, batch):
        actions = batch["action"]
        return self.velocity(self.encode(batch), actions, actions[:, 0, 0]).sub(0.5).square().mean()


class Sharded(LightningModule):
    def __init__(self, shard=lambda module: None):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.shard = Network(), shard
        self.register_forward_hook(lambda module, inputs, loss: loss + 0)

    def configure_model(self):
        self.shard(self)

    def forward(self, batch):
        return self.network(batch)

    def training_step(self, batch, batch_idx):
        return self(batch)

    def encode(self, observation):
        self.network({"observation.state": observation["observation.state"], "action": self.zeros(observation)})
        return self.network.encode(observation)  # after a real pass, which would free the weights

    def zeros(self, observation):
        return observation["observation.state"].new_zeros(len(observation["observation.state"]), *CHUNK)

    def configure_eval_policy(self):
        return FlowPolicy(self.network.velocity, encode=self.encode, noise_shape=CHUNK, convention="noise_at_zero")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class WithLoop(Sharded):
    def validation_step(self, batch, batch_idx):
        return self(batch)


class Decoding(Sharded):
    """Calls a part of itself again and again, as a head does until its end token. Rank 1 needs one more call."""

    def __init__(self, shard, part):
        super().__init__(shard)
        self.part = part

    def encode(self, observation):
        batch = {"observation.state": observation["observation.state"], "action": self.zeros(observation)}
        context = self.network.encode(observation)
        for _ in range(1 + (RANK == 1)):
            self.network(dict(batch)) if self.part == "network" else self.network.blocks(context)
        return context


class FSDPOnCPU(FSDPStrategy):
    """Lightning hands FSDP a GPU's number, and has it offload saved weights to the CPU, which crashes on a CPU."""

    def lightning_module_state_dict(self):
        return self.model.state_dict()

    def optimizer_state(self, optimizer):
        return {}

    def _setup_model(self, model):
        if any(isinstance(part, fsdp.FullyShardedDataParallel) for part in model.modules()):
            return model
        return wrapped(model, mixed_precision=self.mixed_precision_config, **self.kwargs)


def wrapped(module, **options):
    options = {"auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy({Block}), "use_orig_params": True} | options
    return fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


def wrap_network(module, **options):
    module.network = wrapped(module.network, **options)


def fully_shard(*names, **options):
    def shard(module):
        for part in (*module.network.blocks, *map(module.get_submodule, names)):
            fsdp.fully_shard(part, mesh=module.device_mesh["data_parallel"], **options)

    return shard


def model_parallel(**options):
    from lightning.pytorch.strategies import ModelParallelStrategy

    sizes = {"data_parallel_size": SIZE, "tensor_parallel_size": 1} | options
    return ModelParallelStrategy(**sizes, save_distributed_checkpoint=False)


def callback(**options):
    # 4 batches and 5 episodes: some ranks have more to do than others.
    return VLAEvalCallback(**{"dataloader": held_out(14), "rollouts": slider(episodes=5, conditions=[])} | options)


def fit(name, make_module, make_strategy, *validation):
    def train(*callbacks, **options):
        trainer = make_trainer(*callbacks, strategy=make_strategy(), devices=SIZE, **options)
        trainer.fit(make_module(), loader(24), *validation)
        for part in trainer.model.modules():
            getattr(part, "reshard", lambda: None)()
        return [weight.to_local() if hasattr(weight, "to_local") else weight for weight in trainer.model.parameters()]

    Block.calls, history = 0, History()
    best = ModelCheckpoint(name, "best", monitor="val/energy_score")
    weights = train(callback(), history, best, logger=TensorBoardLogger(name, version=0))
    calls = Block.calls
    is_untouched = all(map(torch.equal, weights, train()))
    return {"calls": calls, "is untouched": is_untouched, "metrics": {s: scores(m) for s, m in history.metrics.items()}}


def validate(**options):
    trainer = make_trainer(callback(**options), strategy=model_parallel(), devices=SIZE)
    return scores(trainer.validate(Sharded(fully_shard("network")), verbose=False)[0])


def decode(shard, part, make_strategy):
    trainer = make_trainer(callback(), strategy=make_strategy(), devices=SIZE)
    return scores(trainer.validate(Decoding(shard, part), verbose=False)[0])


def shard_whole(**options):
    return lambda module: fsdp.fully_shard(module.network, mesh=module.device_mesh["data_parallel"], **options)


def refusal(action):
    try:
        action()
    except Exception as error:
        return str(error)


def half():
    return fully_shard("network", mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))


FITS = {
    "FSDP, wrapped by a policy": (Sharded, FSDPOnCPU),
    "FSDP, with flat parameters and a loop": (WithLoop, lambda: FSDPOnCPU(use_orig_params=False), held_out(12)),
    "FSDP, wrapped by hand": (lambda: Sharded(wrap_network), FSDPOnCPU),
    "fully_shard, on the network": (lambda: Sharded(fully_shard("network")), model_parallel),
    "fully_shard, on the module with a loop": (lambda: WithLoop(fully_shard("")), model_parallel, held_out(12)),
    "fully_shard, on each layer": (lambda: Sharded(fully_shard("network.stem", "network.head")), model_parallel),
    "fully_shard, nested": (lambda: Sharded(fully_shard("network", "")), model_parallel),
    "FSDP, nested": (Sharded, lambda: FSDPOnCPU(auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({Block, Network}))),
    "half fully_shard": (lambda: Sharded(half()), model_parallel),
}
#: Layouts in which the extra call gathers weights, and others in which they stay gathered.
DECODERS = {
    "FSDP, blocks": (lambda module: None, "blocks", FSDPOnCPU),
    "fully_shard, blocks": (fully_shard("network"), "blocks", model_parallel),
    "fully_shard, a unit that frees its weights": (shard_whole(reshard_after_forward=True), "network", model_parallel),
}
GATHERED_DECODERS = {
    "FSDP, one unit": (partial(wrap_network, auto_wrap_policy=None), "network", FSDPOnCPU),
    "fully_shard, one unit": (shard_whole(reshard_after_forward=False), "network", model_parallel),
}
UNEVEN = range(7), range(7, 11), []
FEWER_THAN_RANKS = {"rollouts": slider(episodes=1, conditions=[])}


def whole_episodes():
    return {"dataloader": DataLoader(Episodes(), 16), "max_examples": 40}


def main():
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["break"]:
        Block.fails_at = 9 if RANK == 1 else None
        validate()
        return
    results = {name: fit(name, *case) for name, case in FITS.items()}
    results["idle ranks"] = validate(dataloader=DataLoader(Stream(Demos(11), UNEVEN[RANK]), 2), **FEWER_THAN_RANKS)
    results["whole episodes"] = validate(**whole_episodes())
    results |= {name: refusal(partial(decode, *case)) for name, case in DECODERS.items()}
    results |= {name: decode(*case) for name, case in GATHERED_DECODERS.items()}
    broken = Slider("raise" if RANK == 1 else None, "build")
    results["broken simulator"] = refusal(lambda: validate(rollouts=slider(broken)))
    parallel = model_parallel(data_parallel_size=1, tensor_parallel_size=SIZE)
    results["tensors"] = refusal(lambda: make_trainer(callback(), strategy=parallel, devices=SIZE).validate(Sharded()))
    Path(f"results.{RANK}").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
