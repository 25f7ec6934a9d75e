"""Scores the checkpoints that train.py left on their held-out episodes, and stores that beside their outcomes.

OMP_NUM_THREADS=1 python benchmarks/held_out_selection/score.py pusht_lowdim.npz
"""

import warnings

import criteria
import numpy as np
import torch
from models import Model
from worlds import World, build_world

from lightning_vla_eval import Evaluator
from lightning_vla_eval.analysis.ranking import rank_checkpoints
from lightning_vla_eval.records import Origin
from runs import RESULTS, RUNS, Run, parse_options

KEYS = ("robust_action_error", "energy_score", "energy_score_executed", "action_mse", "reverse_kl", "velocity_loss")


def sample(model: Model, batch: dict, draws: int, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The samples and the target as criteria.py takes them."""
    policy, is_pad = model.policy(), batch["action_is_pad"].numpy()[:, None, :, None]
    torch.manual_seed(0)
    with torch.no_grad():
        samples = policy.sample_chunks(policy.encode(batch), draws).numpy()
    return tuple(np.where(is_pad, np.nan, each / scale) for each in (samples, batch["action"].numpy()[:, None]))


def score(run: Run, world: World, checkpoints: list[dict]) -> dict[str, np.ndarray]:
    """Each criterion's value for each checkpoint, and whether the shortlist holds it."""
    model, batch, rows, records, quantiles = Model(run.head, world), world.batch(range(world.held_out)), [], [], []
    with Evaluator(dataloader=[batch], executed=criteria.EXECUTED) as evaluator:
        for step, weights in enumerate(checkpoints):
            model.load_state_dict(weights)
            result, scale = evaluator.evaluate(model.policy()), np.array(evaluator.scales[""])
            records.append(result.records(Origin.new(run.seed, {}), step)[0])
            samples, target = sample(model, batch, 8, scale)
            rivals = {
                "replan overlap": criteria.replan_overlap(samples, batch["episode_index"].numpy()),
                "MSE in critical intervals": criteria.critical_error(samples, target),
                "action L1": np.nanmean(abs(samples - target)),
            }
            ours = {f"val/{key}": result.scores.get(f"val/{key}", np.nan) for key in KEYS}
            rows.append(ours | rivals | criteria.other_definitions(samples, target))
            # The balance asks for 64 samples. On every eighth frame, they cost what the others' 8 do.
            many = sample(model, world.batch(range(0, world.held_out, 8)), 64, scale)
            quantiles.append(criteria.error_quantiles(np.subtract(*many)))
    shortlist = [each.index for each in rank_checkpoints(records).shortlist]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]} | {
        "coverage-reliability balance": criteria.balance(np.array(quantiles)),
        "shortlist": np.isin(range(len(checkpoints)), shortlist),
    }


def main() -> None:
    options, results = parse_options(__doc__), dict(np.load(RESULTS)) if RESULTS.exists() else {}
    warnings.filterwarnings("ignore", "All 8 samples|Mean of empty slice")
    for run in (run for run in RUNS if options.only in f"{run.half} {run.name}"):
        folder = options.output / run.name
        world = build_world(run.world, run.demonstrations, run.seed, folder, options.pusht)
        scores = score(run, world, torch.load(folder / "checkpoints.pt", weights_only=True))
        # One array for each run keeps the file small.
        results[f"{run.name}/scores"] = np.rec.fromarrays(scores.values(), names=[*scores])
        results[f"{run.name}/outcomes"] = np.load(folder / "outcomes.npy")
        np.savez_compressed(RESULTS, **results)


if __name__ == "__main__":
    main()
