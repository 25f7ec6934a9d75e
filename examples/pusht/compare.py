"""Trains a regression, a token and a flow head on human PushT demonstrations, and scores them on one scale."""

import argparse
import statistics

import gym_pusht  # noqa: F401 (registers the env)
import gymnasium
import torch
from demonstrations import CHUNK, HISTORY, Batches, Demonstrations
from features import FEATURES, encode, from_model, to_model
from heads import Flow, Regression, Tokens
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader

from lightning_vla_eval import Rollouts, VLAEvalCallback, split_by_episode
from lightning_vla_eval.analysis import factored_rows
from lightning_vla_eval.suites import GymSuite

INTEGRATION_STEPS = (1, 2, 5, 10)
HEADER = (
    "| Head | Robust error | Action MSE | Energy score ± s.e. | Executed part | Spread | Success (95% interval) "
    "| Coverage ± s.e. |\n|---|---|---|---|---|---|---|---|"
)


def pusht():
    """The env counts it a success when the block covers 95% of the goal, and its reward is the share of that."""
    return GymSuite(
        lambda: gymnasium.make("gym_pusht/PushT-v0", visualization_width=128, visualization_height=128),
        progress=lambda step: step.reward,
        instruction="push the T onto its outline",
        name="pusht",
    )


class Model(LightningModule):
    """One of the heads on the features, with the training recipe that they share."""

    def __init__(self, kind):
        super().__init__()
        self.head = kind(FEATURES, (CHUNK, 2))

    def training_step(self, batch):
        context = encode(batch)
        return self.head.loss(context, to_model(batch["action"], context))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3, weight_decay=0.05, foreach=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def configure_eval_policy(self, **options):
        return self.head.policy(encode, to_model, from_model, HISTORY, **options)


class Comparison:
    """Gives every head the same split, the same scale of actions and the same scenes."""

    def __init__(self, options):
        demonstrations = Demonstrations(options.demonstrations)
        training, held_out = split_by_episode(demonstrations, demonstrations.episodes, held_out=0.1)
        self.batches, self.held_out = Batches(training, size=256), DataLoader(held_out, batch_size=512)
        self.scale = self.batches.columns["action"][:, 0].std(dim=0).tolist()
        self.options = options

    def callback(self, episodes, split, policy=None):
        rollouts = Rollouts(pusht(), episodes=episodes, split=split, execute=4, workers=self.options.workers)
        return VLAEvalCallback(
            policy, dataloader=self.held_out, max_examples=None, action_scale=self.scale, rollouts=rollouts
        )

    def train(self, kind):
        seed_everything(self.options.seed)
        head, steps = Model(kind), self.options.steps
        Trainer(
            max_steps=steps,
            val_check_interval=max(steps // 2, 1),
            check_val_every_n_epoch=None,
            default_root_dir=f"{self.options.output}/{kind.__name__.lower()}",
            callbacks=[self.callback(min(self.options.episodes, 10), "validation")],
            devices=1,
        ).fit(head, self.batches)
        return head

    def row(self, label, head, policy):
        """The last weights' scores, as a line of the table."""
        callback = self.callback(self.options.episodes, "test", lambda _: policy)
        trainer = Trainer(default_root_dir=self.options.output, logger=False, callbacks=[callback], devices=1)
        trainer.validate(head, verbose=False)
        scores = {key.removeprefix("val/"): float(value) for key, value in trainer.callback_metrics.items()}
        episodes = callback.last_evaluation.episodes
        (success,) = factored_rows(episodes)
        coverage = [episode.progress for episode in episodes if episode.outcome not in ("error", "solved_at_reset")]
        cells = [
            label,
            f"{scores['robust_action_error']:.4f}",
            f"{scores['action_mse']:.4f}",
            f"{scores['energy_score']:.4f} ± {scores['energy_score_se']:.4f}",
            f"{scores['energy_score_executed']:.4f}",
            f"{scores['sample_spread']:.4f}",
            f"{success.successes}/{success.trials} ({success.low:.0%} to {success.high:.0%})",
            f"{statistics.mean(coverage):.3f} ± {statistics.stdev(coverage) / len(coverage) ** 0.5:.3f}",
        ]
        return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("demonstrations", help="an .npz file with state, action and episode_ends")
    parser.add_argument("--steps", type=int, default=8000, help="training steps for each head")
    parser.add_argument("--episodes", type=int, default=100, help="test episodes for each row, at least 2")
    parser.add_argument("--workers", type=int, help="simulator processes; by default one for each core")
    parser.add_argument("--seed", type=int, default=0, help="of the training runs")
    parser.add_argument("--output", default="runs/pusht", help="where logs and checkpoints go")
    options = parser.parse_args()
    if options.episodes < 2:
        parser.error(f"--episodes must be at least 2, got {options.episodes}")
    comparison, rows = Comparison(options), []
    for kind in (Regression, Tokens):
        head = comparison.train(kind)
        rows.append(comparison.row(kind.__name__, head, head.configure_eval_policy()))
    flow = comparison.train(Flow)
    rows += [comparison.row(f"Flow, steps={n}", flow, flow.configure_eval_policy(steps=n)) for n in INTEGRATION_STEPS]
    print(HEADER, *rows, sep="\n")


if __name__ == "__main__":
    main()
