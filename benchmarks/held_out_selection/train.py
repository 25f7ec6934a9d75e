"""Trains the runs, and plays each checkpoint. It goes on where it stopped, and several copies share the work.

OMP_NUM_THREADS=1 python benchmarks/held_out_selection/train.py pusht_lowdim.npz
"""

import copy
import math
import time

import filelock
import numpy as np
import torch
from models import Model
from worlds import World, budget_of, build_world

from lightning_vla_eval import Evaluator, Rollouts
from runs import CHECKPOINTS, RUNS, Run, parse_options

PEAK_RATE = 3e-3


def learning_rate(schedule: str, done: float) -> float:
    """``"diverging"`` follows the cosine for 60% of the run, and then grows to 20 times the peak."""
    cosine = (1 + math.cos(math.pi * min(done, 0.6 if schedule == "diverging" else 1))) / 2
    if schedule == "diverging" and done > 0.6:
        return PEAK_RATE * cosine * (20 / cosine) ** ((done - 0.6) / 0.4)
    return PEAK_RATE * min(1, done / 0.02) * (1 / 3 if schedule in ("constant", "averaging") else cosine)


def train(run: Run, world: World) -> list[dict]:
    """The checkpoints' weights. On PushT they are a moving average, as is usual there."""
    budget, model, rows = budget_of(run.world), Model(run.head, world), range(world.held_out, world.steps)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    average, checkpoints = copy.deepcopy(model) if run.world == "pusht" else None, []
    has_fixed_features = not list(world.encoder.parameters())
    if has_fixed_features:
        parts = [model.inputs(world.batch(rows[start : start + 4096])) for start in range(0, len(rows), 4096)]
        columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    for step in range(1, budget.steps + 1):
        picked, done = torch.randint(len(rows), (budget.batch_size,)), step / budget.steps
        if has_fixed_features:
            context, chunks = (column[picked] for column in columns)
        else:
            context, chunks = model.inputs(world.batch((picked + rows.start).tolist()))
        loss = model.head.loss(context, chunks)
        if run.schedule == "averaging" and done > 0.5:
            # The second half fine-tunes more and more on the samples' MSE, which pulls them to the mean.
            error = (model.head.sample(context, torch.randn_like(chunks)) - chunks).square().mean()
            loss = loss.lerp(error, (2 * done - 1) ** 3)
        optimizer.param_groups[0]["lr"] = learning_rate(run.schedule, done)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if average and step % 10 == 0:
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, max(0.01, 100 / (step + 90)))
        if step % (budget.steps // CHECKPOINTS) == 0:
            checkpoints.append(copy.deepcopy((average or model).state_dict()))
    return checkpoints


def play(run: Run, world: World, checkpoints: list[dict]) -> np.ndarray:
    """Whether each checkpoint succeeds in each scene."""
    model, outcomes = Model(run.head, world), []
    rollouts = Rollouts(world.suite, episodes=budget_of(run.world).episodes, conditions=[], workers=0, max_batch=64)
    with Evaluator(rollouts=rollouts) as evaluator:
        for weights in checkpoints:
            model.load_state_dict(weights)
            outcomes.append([episode.outcome == "success" for episode in evaluator.evaluate(model.policy()).episodes])
    return np.array(outcomes)


def main() -> None:
    options = parse_options(__doc__)
    for run in RUNS:
        folder = options.output / run.name
        if options.only not in f"{run.half} {run.name}" or (folder / "outcomes.npy").exists():
            continue
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(folder / "lock").acquire(blocking=False)
        except filelock.Timeout:
            continue
        with lock:
            torch.manual_seed(run.seed)
            start = time.process_time()
            world = build_world(run.world, run.demonstrations, run.seed, folder, options.pusht)
            if not (folder / "checkpoints.pt").exists():
                torch.save(train(run, world), folder / "checkpoints.pt")
            np.save(folder / "outcomes.npy", play(run, world, torch.load(folder / "checkpoints.pt", weights_only=True)))
            rates = np.load(folder / "outcomes.npy").mean(axis=1).round(2)
            print(f"{run.name}: {time.process_time() - start:.0f} CPU-seconds, success", *rates, flush=True)


if __name__ == "__main__":
    main()
