"""Times a held-out pass of SmolVLA at its real size against the same work through LeRobot's own methods.

    OMP_NUM_THREADS=1 .venv-lerobot/bin/python benchmarks/lerobot_held_out.py

The weights are random and float32. The inputs are LIBERO's: two 256 px cameras, 8 state values and 7 action values.
"""

import resource
import time
from contextlib import contextmanager

import torch
from jsonargparse import CLI
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAConfig, SmolVLAPolicy
from torch.utils.data import DataLoader

from lightning_vla_eval import Evaluator
from lightning_vla_eval.policy import LeRobotPolicy

INPUTS = {
    "observation.images.image": PolicyFeature(FeatureType.VISUAL, (3, 256, 256)),
    "observation.images.image2": PolicyFeature(FeatureType.VISUAL, (3, 256, 256)),
    "observation.state": PolicyFeature(FeatureType.STATE, (8,)),
}


def peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@contextmanager
def timed(seconds, name):
    start = time.process_time()
    yield
    seconds[name] = time.process_time() - start
    print(f"{name}: {seconds[name]:.1f} CPU-s; the process's peak so far is {peak_gigabytes():.2f} GB", flush=True)


def main(batch_size: int = 1, samples: int = 8):
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (7,))}
    config, seconds = SmolVLAConfig(input_features=INPUTS, output_features=outputs, device="cpu"), {}
    with timed(seconds, "building"):
        policy = SmolVLAPolicy(config).float().eval()
    print(f"{sum(weight.numel() for weight in policy.parameters()) / 1e6:.0f}M parameters")
    pre, post = make_pre_post_processors(config)
    example = {key: torch.rand(feature.shape) for key, feature in INPUTS.items()}
    example |= {"action": torch.rand(config.chunk_size, 7), "task": "pick up the milk and place it in the basket"}
    loader = DataLoader([example] * batch_size, batch_size)

    # First, so that it is the one to pay for a cold start.
    with timed(seconds, "held-out pass"):
        evaluator = Evaluator(dataloader=loader, num_samples=samples, max_examples=None)
        scores = evaluator.evaluate(LeRobotPolicy(policy, pre, post)).scores
    with timed(seconds, "LeRobot's methods"), torch.no_grad():
        batch = pre(next(iter(loader)))
        for _ in range(samples):
            post(policy.predict_action_chunk(batch))
        policy.forward(batch)
    own, ours = seconds["LeRobot's methods"], seconds["held-out pass"]
    print(f"{own / ours:.2f} times as fast, for {', '.join(scores)}")


if __name__ == "__main__":
    CLI(main)
