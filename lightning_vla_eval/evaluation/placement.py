"""Where, and in what precision, a policy runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_vla_eval.evaluation.isolation import eval_mode, kept_generators
from lightning_vla_eval.policy.batches import map_tensors
from lightning_vla_eval.policy.networks import device_of, dtype_of, networks_of
from lightning_vla_eval.policy.protocol import Policy, check_policy

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """A policy's surroundings.

    Attributes:
        dtype: what floating inputs are cast to, or None to leave them.
        forward: entered around model calls, and around nothing else: autocast, for one.
        networks: put in eval mode during an evaluation.
        with_weights: for a sharded model, runs a function with the weights of its outer modules gathered.
    """

    device: torch.device
    dtype: torch.dtype | None = None
    forward: Callable[[], AbstractContextManager[Any]] = nullcontext
    networks: Sequence[nn.Module] = ()
    with_weights: Callable[[Callable[[], Any]], Any] | None = None

    @classmethod
    def of(cls, policy: Policy, device: torch.device | str | None = None) -> "Placement":
        """Follow the policy's own weights."""
        networks = networks_of(policy)
        return cls(torch.device(device or device_of(networks)), dtype_of(networks), networks=networks)

    @property
    def is_sharded(self) -> bool:
        return self.with_weights is not None

    def call(self, model_calls: Callable[[], T]) -> T:
        with self.forward():
            return self.with_weights(model_calls) if self.with_weights else model_calls()

    def move(self, batch: Any) -> Any:
        return map_tensors(lambda value: self.upload(value, self.dtype if value.is_floating_point() else None), batch)

    def upload(self, value: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        # A blocking copy to a GPU first waits for all that is queued there.
        return value.to(self.device, dtype, non_blocking=self.device.type == "cuda")

    @contextmanager
    def evaluating(self, policy: Policy) -> Iterator[None]:
        """Run a policy in eval mode, and leave the modes and the generators as they were found."""
        check_policy(policy)
        with kept_generators(self.device), eval_mode(self.networks):
            if callable(reset := getattr(policy, "reset", None)):
                reset()
            yield
