"""Fine-tunes SmolVLA on LIBERO under Lightning, and keeps the checkpoint that does best in the simulator.

    python examples/smolvla_libero.py

It needs the `lerobot` and `libero` extras and, at this size, a GPU. docs/lerobot.md has the details.
"""

from pathlib import Path

import torch
from jsonargparse import CLI
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata, resolve_delta_timestamps
from lerobot.policies.factory import make_policy, make_pre_post_processors
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_vla_eval import Rollouts, VLAEvalCallback
from lightning_vla_eval.evaluation import split_by_episode
from lightning_vla_eval.policy import LeRobotPolicy
from lightning_vla_eval.suites import Libero


class LeRobotModule(LightningModule):
    """Trains a LeRobot policy on raw batches, with the optimizer and the schedule of its config."""

    def __init__(self, policy, preprocessor, postprocessor):
        super().__init__()
        self.policy, self.preprocessor, self.postprocessor = policy.train(), preprocessor, postprocessor

    def training_step(self, batch):
        cameras = self.policy.config.image_features
        images = {key: batch[key] / 255 for key in cameras if batch[key].dtype == torch.uint8}
        loss, _ = self.policy(self.preprocessor(batch | images))
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = self.policy.config.get_optimizer_preset().build(self.policy.get_optim_params())
        schedule = self.policy.config.get_scheduler_preset().build(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def configure_eval_policy(self):
        return LeRobotPolicy(self.policy, self.preprocessor, self.postprocessor)


def main(
    pretrained: str = "lerobot/smolvla_base",
    dataset: str = "HuggingFaceVLA/libero",
    dataset_root: str | None = None,
    suites: str = "all",
    tasks: list[int] | None = None,
    steps: int = 30_000,
    validations: int = 6,
    batch_size: int = 64,
    episodes: int = 2,
    loaders: int = 8,
    simulators: int | None = None,
    output: str = "runs/smolvla",
):
    seed_everything(0)
    metadata = LeRobotDatasetMetadata(dataset, dataset_root)
    config = PreTrainedConfig.from_pretrained(pretrained)
    config.pretrained_path, config.input_features = pretrained, {}  # the data set's cameras replace the checkpoint's
    config.device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = make_policy(config, ds_meta=metadata)
    module = LeRobotModule(policy, *make_pre_post_processors(config, dataset_stats=metadata.stats))

    times = resolve_delta_timestamps(config, metadata)
    frames = LeRobotDataset(dataset, dataset_root, delta_timestamps=times, return_uint8=True)
    training, held_out = split_by_episode(frames, held_out=0.05)

    suite = Libero(suites, tasks, image_size=config.image_features["observation.images.image"].shape[-1])
    evaluation = VLAEvalCallback(
        dataloader=DataLoader(held_out, batch_size, num_workers=loaders),
        max_examples=512,
        rollouts=Rollouts(suite, episodes=episodes, conditions=[], workers=simulators),
    )
    best = ModelCheckpoint(monitor="rollout/score", mode="max")
    trainer = Trainer(
        accelerator=config.device,
        devices=1,
        max_steps=steps,
        val_check_interval=steps // validations,
        check_val_every_n_epoch=None,
        gradient_clip_val=config.optimizer_grad_clip_norm,
        callbacks=[evaluation, best],
        default_root_dir=output,
    )
    trainer.fit(module, DataLoader(training, batch_size, shuffle=True, num_workers=loaders))

    module.load_state_dict(torch.load(best.best_model_path, map_location="cpu", weights_only=True)["state_dict"])
    for part in (module.policy, module.preprocessor, module.postprocessor):
        part.save_pretrained(Path(output) / "best")
    print(f"Best rollout/score: {best.best_model_score:.3f}. In LeRobot's format, it is in {output}/best.")
    return trainer


if __name__ == "__main__":
    CLI(main)
