"""What the evaluations need of a model, and adapters that give it."""

from lightning_vla_eval.policy.adapters import FlowPolicy, SamplerPolicy
from lightning_vla_eval.policy.lerobot import LeRobotPolicy
from lightning_vla_eval.policy.per_episode import PerEpisode, share_weights
from lightning_vla_eval.policy.protocol import Policy
from lightning_vla_eval.policy.remote import RemotePolicy

__all__ = ["FlowPolicy", "LeRobotPolicy", "PerEpisode", "Policy", "RemotePolicy", "SamplerPolicy", "share_weights"]
