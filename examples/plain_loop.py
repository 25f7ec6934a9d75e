"""The evaluator in a plain PyTorch loop, on one process or several, with no Lightning Trainer.

pip install accelerate
python examples/plain_loop.py  # or: accelerate launch examples/plain_loop.py
tensorboard --logdir runs/plain_loop
lightning-vla-eval report runs/plain_loop
"""

import torch
from accelerate import Accelerator
from torch import nn

from lightning_vla_eval import Evaluator, FlowPolicy, Rollouts, RunWriter
from lightning_vla_eval.minivla import TabletopData
from lightning_vla_eval.suites import Tabletop


class Flow(nn.Module):
    """A small flow model on the tabletop's true state. Its forward pass gives the training loss."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(21, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 16))

    def encode(self, observation):
        pusher, puck, zone = observation["observation.environment_state"][:, :6].split(2, dim=1)
        return torch.cat([20 * (puck - pusher), 10 * (zone - puck)], dim=1)

    def velocity(self, context, x, t):
        return self.net(torch.cat([context, x.flatten(1), t[:, None]], dim=1)).view_as(x)

    def forward(self, batch):
        actions = batch["action"]
        noise, t = torch.randn_like(actions), torch.rand_like(actions[:, 0, 0])
        x = noise + t[:, None, None] * (actions - noise)
        return nn.functional.mse_loss(self.velocity(self.encode(batch), x, t), actions - noise)


torch.manual_seed(0)
accelerator, flow, data = Accelerator(), Flow(), TabletopData(demonstrations=200, held_out=20, true_state=True)
model, optimizer, loader = accelerator.prepare(flow, torch.optim.Adam(flow.parameters(), 3e-3), data.train_dataloader())
policy = FlowPolicy(flow.velocity, encode=flow.encode, noise_shape=(8, 2), convention="noise_at_zero")
rollouts = Rollouts(Tabletop(true_state=True), episodes=20, conditions=["near_the_rim", "slower_pusher"])

with (
    Evaluator(dataloader=data.val_dataloader(), rollouts=rollouts) as evaluator,
    RunWriter("runs/plain_loop", 0) as writer,
):
    for epoch in range(1, 21):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch))
            optimizer.step()
        if epoch % 5 == 0:
            result = evaluator.evaluate(policy, videos=True)
            writer.write(result, step=epoch * len(loader))
            accelerator.print(epoch, result.metrics["val/robust_action_error"], result.metrics["rollout/success"])
