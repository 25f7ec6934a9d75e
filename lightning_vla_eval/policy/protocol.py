"""What a policy is, and how the networks behind one are found."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vla_eval._arguments import InputError


@runtime_checkable
class Policy(Protocol):
    """The interface that the evaluations need of a model: from a batch of observations to sampled chunks of actions.

    Any object with ``history``, ``encode`` and ``sample_chunks`` is one, and :class:`FlowPolicy` and
    :class:`SamplerPolicy` make one from a function. In shapes, ``B`` counts observations, ``S`` samples, ``H`` the
    steps of a chunk and ``A`` the values of an action.

    The evaluations also use these members where a policy has them:

    - ``noise_shape``: one draw's shape. The policy is then handed its noise, so a draw does not depend on its batch.
    - ``velocities(context, actions, noise, quantile, mask)``: as in :class:`FlowPolicy`, for the velocity loss.
    - ``reset()``: called before each evaluation, to drop whatever the model has queued.
    - ``repeats = False``: its answers differ between equal calls without having state, as a server's do. Any other
      policy whose answers do is refused: see :class:`PerEpisode`.
    - ``ensemble``: the default of that argument of :class:`Rollouts`.
    - ``networks()``: the ``nn.Module`` objects behind it, which give the device and are put in eval mode.
    - ``target_steps(demonstrated_shape, sampled_steps)``: the slice of the demonstrated steps that samples are scored
      against, where demonstrations start before now or run on past the chunk.
    - ``read_inputs(observation)``: what the policy makes of an observation, where it takes several formats. Held-out
      and rollout observations are then compared in that form.

    Example:
        >>> class StandStill:
        ...     history = 1
        ...
        ...     def encode(self, observation):
        ...         return observation["observation.state"]
        ...
        ...     def sample_chunks(self, context, num_samples, noise=None):
        ...         return context.new_zeros(len(context), num_samples, 8, 2)
        >>> isinstance(StandStill(), Policy)
        True
    """

    #: How many consecutive control steps an observation holds.
    history: int

    def encode(self, observation: Any) -> Any:
        """Do the work that all samples share, such as a backbone's pass. Only this policy reads the result."""

    def sample_chunks(self, context: Any, num_samples: int, noise: Tensor | None = None) -> Tensor:
        """Draw chunks of actions, independently of each other.

        Args:
            context: what :meth:`encode` returned.
            num_samples: ``S``.
            noise: ``(B, S, *noise_shape)``, standard normal. Only a policy that has a ``noise_shape`` is given any.

        Returns:
            ``(B, S, H, A)``, in the environment's units. A NumPy array will do too.
        """


def check_policy(policy: object) -> None:
    """Refuse an object that lacks part of the protocol."""
    if missing := [name for name in ("encode", "sample_chunks", "history") if not hasattr(policy, name)]:
        raise TypeError(
            f"Expected a Policy, such as FlowPolicy or SamplerPolicy, got {type(policy).__name__}, "
            f"which lacks {', '.join(missing)}."
        )


def from_numpy(chunks: object) -> object:
    """A NumPy array as a tensor on the CPU, and anything else as it is."""
    # Copied, since a sampler may reuse its buffer, and torch takes no read-only or reversed array.
    return torch.from_numpy(chunks.copy()) if isinstance(chunks, np.ndarray) else chunks


def check_chunks(chunks: object, batch: int, num_samples: int) -> Tensor:
    """What ``sample_chunks`` gave, as a tensor, if it holds ``num_samples`` draws for each observation."""
    chunks = from_numpy(chunks)
    if not isinstance(chunks, Tensor) or chunks.shape[:2] != (batch, num_samples):
        got = tuple(chunks.shape) if isinstance(chunks, Tensor) else type(chunks).__name__
        raise InputError(
            f"sample_chunks must return a tensor or array of shape ({batch}, {num_samples}, H, A), got {got}."
        )
    return chunks


def networks_behind(*functions: object) -> list[nn.Module]:
    """The modules that these callables are or use: a method's owner or its attributes, arguments, or a closure's."""
    candidates: list[object] = []
    for function in functions:
        if isinstance(function, functools.partial):
            candidates += [function.func, *function.args, *function.keywords.values()]
        elif inspect.isfunction(function):
            named = inspect.getclosurevars(function)
            candidates += [*named.nonlocals.values(), *named.globals.values()]
        else:
            candidates.append(function)
    owners: list[object] = []
    for candidate in candidates:
        owner = candidate.__self__ if inspect.ismethod(candidate) else candidate
        is_wrapper = owner is not candidate and not isinstance(owner, nn.Module)
        owners += getattr(owner, "__dict__", {}).values() if is_wrapper else [owner]
    return list({id(owner): owner for owner in owners if isinstance(owner, nn.Module)}.values())


def networks_of(policy: object) -> list[nn.Module]:
    """What the policy's ``networks()`` gives, or else the policy itself and the modules among its attributes."""
    if callable(listing := getattr(policy, "networks", None)):
        return list(listing())
    attributes = getattr(policy, "__dict__", {}).values()
    return [found for found in (policy, *attributes) if isinstance(found, nn.Module)]


def device_of(networks: Iterable[nn.Module]) -> torch.device:
    """The device of the first weight, or the CPU where there is none."""
    return next((weight.device for network in networks for weight in network.parameters()), torch.device("cpu"))


def dtype_of(networks: Iterable[nn.Module]) -> torch.dtype | None:
    """The one floating type of all the weights, or None where they have several or none."""
    types = {weight.dtype for network in networks for weight in network.parameters() if weight.is_floating_point()}
    return types.pop() if len(types) == 1 else None
