"""The metric, the held-out pass and rollouts on a GPU, with a transformer policy of 300 million random weights.

`--device cpu --layers 1 --width 64 --workers 1 2` checks the script without a GPU.
"""

import argparse
import time
import warnings
from contextlib import contextmanager
from functools import partial

import torch
from energy import with_cdist
from timing import fastest
from torch import nn
from torch.utils.data import DataLoader

from lightning_vla_eval import Evaluator, FlowPolicy, RolloutRunner, Rollouts
from lightning_vla_eval.evaluation.inference import InferenceContext
from lightning_vla_eval.metrics.functional import energy_score
from lightning_vla_eval.suites import Tabletop

CHUNK, SAMPLES, IMAGE = (8, 2), 8, "observation.images.top"


class Transformer(nn.Module):
    """A backbone on 64 patches, and a head of a quarter of its depth on the chunk's steps."""

    def __init__(self, layers, width):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True, norm_first=True)
        stack = partial(nn.TransformerEncoder, layer, enable_nested_tensor=False)
        self.patches, self.backbone = nn.Conv2d(3, width, 8, 8), stack(layers)
        self.steps, self.head, self.out = nn.Linear(3, width), stack(max(1, layers // 4)), nn.Linear(width, 2)

    def encode(self, observation):
        return self.backbone(self.patches(observation[IMAGE]).flatten(2).mT).mean(dim=1, keepdim=True)

    def velocity(self, context, x, t):
        return self.out(self.head(context + self.steps(torch.cat([x, t[:, None, None].expand(-1, 8, 1)], dim=2))))


def finished(function, *arguments):
    function(*arguments)
    if device.type == "cuda":
        torch.cuda.synchronize()


@contextmanager
def host_waits():
    """Gives a list with a warning for each time that the host waits for the GPU."""
    mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        mode("warn")
        yield waits
        mode("default")


def metric():
    for shape in ((64, 8, 112), (4096, 16, 350), (64, 256, 1600)):
        pair = torch.randn(shape, device=device), torch.randn(shape[0], shape[2], device=device)
        seconds = fastest({each: partial(finished, each, *pair) for each in (energy_score, with_cdist)}, rounds=3)
        print(f"energy score {shape}: cdist / ours {seconds[with_cdist] / seconds[energy_score]:.2f}")


def held_out():
    items = [{IMAGE: torch.rand(3, 64, 64), "action": torch.rand(CHUNK)} for _ in range(1024)]
    loader = DataLoader(items, 32, pin_memory=device.type == "cuda")
    evaluator = Evaluator(dataloader=loader, num_samples=SAMPLES, max_examples=None)

    @torch.no_grad()
    def bare():
        for batch in map(inference.move, loader):
            with inference.autocast():
                context, actions = policy.encode(batch), batch["action"]
                policy.sample_chunks(context, SAMPLES, torch.randn(len(actions), SAMPLES, *CHUNK, device=device))
                model.velocity(context, torch.randn_like(actions), torch.rand(len(actions), device=device))

    ours = partial(evaluator.evaluate, policy, context=inference)
    seconds = fastest({"ours": partial(finished, ours), "bare": partial(finished, bare)}, rounds=3)
    with host_waits() as waits:
        ours()
    print(f"held-out pass / bare calls {seconds['ours'] / seconds['bare']:.2f}; {len(waits)} waits in 32 batches")


def rollouts(workers):
    """The device counts as busy from a call's first kernel to its last, so gaps between kernels count too."""
    spans = []

    def encode(observation):
        spans.append(-time.perf_counter())
        return model.encode(observation)

    def done(chunks, _):
        finished(list)
        spans[-1] += time.perf_counter()
        return chunks

    timed = make_policy(encode=encode, to_model=lambda actions, _: actions, from_model=done)
    with RolloutRunner(Rollouts(Tabletop(), episodes=24, workers=workers)) as runner:
        runner.run(timed, inference)
        spans.clear()
        start = time.perf_counter()
        count = len(runner.run(timed, inference).episodes)
        seconds = time.perf_counter() - start
    print(
        f"{workers:2} workers: {60 * count / seconds:6,.0f} episodes a minute, {sum(spans) / seconds:.0%} in the policy"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--layers", type=int, default=20)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8, 14])
options = parser.parse_args()
device = torch.device(options.device)
model = Transformer(options.layers, options.width).to(device).eval()
make_policy = partial(FlowPolicy, model.velocity, noise_shape=CHUNK, convention="noise_at_zero")
policy = make_policy(encode=model.encode)
autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=device.type == "cuda")
inference = InferenceContext.of(policy, autocast=autocast)
print(f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.1f} million weights on {device}")
metric()
held_out()
for count in options.workers:
    rollouts(count)
