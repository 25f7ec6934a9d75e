"""MiniVLA: image, instruction and state in, and a chunk of actions out by flow matching."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_vla_eval._arguments import check_choice, check_count
from lightning_vla_eval.minivla.encoders import KeypointEncoder, OracleEncoder, PatchEncoder, WordEncoder
from lightning_vla_eval.policy import FlowPolicy
from lightning_vla_eval.suites.tabletop.task import TABLE_HALF_WIDTH

_TEXT_WIDTH = 32
_POINTS = 4
_ACTION_SIZE = 2
_ENCODERS = {"keypoint": KeypointEncoder, "patch": PatchEncoder, "oracle": OracleEncoder}


class MiniVLA(LightningModule):
    """The reference model for the tabletop: a small vision-language-action policy with a flow-matching head.

    It finds points in the image with queries from the instruction's word counts, and an MLP ``v`` turns them into the
    velocity of a chunk. The loss is ``mean((v(x_t, t) - (action - noise))^2)``, at ``x_t = (1 - t) noise + t action``
    and a uniform ``t``. It has no ``validation_step``: ``VLAEvalCallback`` supplies a dummy validation loop.

    Args:
        chunk: actions in a chunk.
        width: of the hidden layers.
        learning_rate: the peak of a one-cycle schedule over the Trainer's steps.
        encoder: ``"keypoint"`` (a spatial softmax), ``"patch"`` (a small transformer on patches) or ``"oracle"``
            (the pucks' true positions, which needs ``true_state=True`` on the data and the suite).

    Example:
        >>> observation = {
        ...     "observation.images.top": torch.rand(1, 3, 64, 64),
        ...     "observation.state": torch.zeros(1, 2),
        ...     "task": ["push the red puck to the upper zone"],
        ... }
        >>> policy = MiniVLA().configure_eval_policy()
        >>> policy.sample_chunks(policy.encode(observation), num_samples=3).shape
        torch.Size([1, 3, 8, 2])
    """

    def __init__(
        self, chunk: int = 8, width: int = 256, learning_rate: float = 3e-3, encoder: str = "keypoint"
    ) -> None:
        super().__init__()
        check_count("chunk", chunk)
        check_count("width", width)
        check_choice("encoder", encoder, _ENCODERS)
        self.save_hyperparameters()
        self._chunk, self._learning_rate = chunk, learning_rate
        self.words = WordEncoder(_TEXT_WIDTH)
        self.vision = _ENCODERS[encoder](_TEXT_WIDTH, _POINTS)
        self.trunk = nn.Sequential(
            nn.Linear(_TEXT_WIDTH + 2 + 6 * _POINTS, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, width),
        )
        self.flow_input = nn.Linear(chunk * _ACTION_SIZE + 1, width)
        self.head = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, chunk * _ACTION_SIZE))

    def encode(self, observation: Mapping[str, Any]) -> Tensor:
        """The context ``(B, width)`` of a batch of observations in :class:`TabletopData`'s keys."""
        text = self.words(observation["task"])
        pusher = observation["observation.state"] / TABLE_HALF_WIDTH
        points = self.vision(observation, text)
        # Pushing depends on small offsets from the pusher, so they are also given magnified.
        offsets = (points - pusher[:, None]).flatten(1)
        return self.trunk(
            torch.cat([text, 2 * pusher, 2 * points.flatten(1), 2 * offsets, 2 * (8 * offsets).tanh()], dim=1)
        )

    def velocity(self, context: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """The flow's velocity at chunks ``x`` of shape ``(B, chunk, 2)`` and times ``t`` of shape ``(B,)``."""
        return self.head(context + self.flow_input(torch.cat([x.flatten(1), 4 * t[:, None] - 2], dim=1))).view_as(x)

    def configure_eval_policy(self) -> FlowPolicy:
        """This model as the policy that the callback and the commands evaluate."""
        shape = self._chunk, _ACTION_SIZE
        return FlowPolicy(self.velocity, encode=self.encode, noise_shape=shape, convention="noise_at_zero")

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        """The flow-matching loss of one batch."""
        actions = batch["action"]
        noise, t = torch.randn_like(actions), torch.rand_like(actions[:, 0, 0])
        x = noise + t[:, None, None] * (actions - noise)
        loss = nn.functional.mse_loss(self.velocity(self.encode(batch), x, t), actions - noise)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(actions))
        return loss

    def configure_optimizers(self) -> Any:
        """AdamW, on a one-cycle schedule."""
        optimizer = torch.optim.AdamW(self.parameters(), self._learning_rate, foreach=True)
        steps = max(int(self.trainer.estimated_stepping_batches), 20)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self._learning_rate, steps, pct_start=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
