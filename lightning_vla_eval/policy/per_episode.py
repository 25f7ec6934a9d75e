"""A policy that has state, of which each episode gets its own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.policy.protocol import Policy, check_policy, networks_behind, networks_of

_Module = TypeVar("_Module", bound=nn.Module)


class PerEpisode:
    """A :class:`Policy` with state, such as an action queue or a recurrent network. Each episode gets one of its own.

    It plays rollouts, with one call for each episode. It has no held-out scores, since those frames have no past.

    Args:
        make: ``make() -> Policy``, which then sees one episode, in batches of one. Let all share the weights, as
            :func:`share_weights` does.

    Example:
        >>> from lightning_vla_eval import SamplerPolicy
        >>> def make():
        ...     own = share_weights(lerobot_policy)
        ...     own.reset()
        ...     return SamplerPolicy(lambda observation: post(own.select_action(pre(observation)))[:, None])
        >>> policy = PerEpisode(make)  # doctest: +SKIP
    """

    def __init__(self, make: Callable[[], Policy]) -> None:
        if not callable(make) or isinstance(make, nn.Module):
            raise TypeError(f"make must be a function that returns a new Policy, got {type(make).__name__}.")
        self._make, self._example = make, make()
        check_policy(self._example)
        self.history = self._example.history
        for name in ("noise_shape", "ensemble", "repeats", "read_inputs"):
            if hasattr(self._example, name):
                setattr(self, name, getattr(self._example, name))

    def networks(self) -> list[nn.Module]:
        """The modules that ``make`` names, and those of one policy that it has made."""
        return list(dict.fromkeys([*networks_behind(self._make), *networks_of(self._example)]))

    def start(self) -> Policy:
        """The policy of a new episode."""
        policy = self._make()
        for network in networks_of(policy):
            if network.training:  # it is new, as the evaluation has put all others in eval mode
                network.eval()
        getattr(policy, "reset", lambda: None)()
        return policy

    def encode(self, observation: Any) -> NoReturn:
        """Refuse a batch that is not an episode's."""
        raise InputError(
            "A PerEpisode policy has no held-out scores, since held-out frames have no past. Pass max_examples=0. For "
            "those scores, add a second callback with a name, and a policy that gives a whole chunk without state."
        )

    def sample_chunks(self, context: Any, num_samples: int, noise: Tensor | None = None) -> NoReturn:
        """Refuse a batch that is not an episode's."""
        self.encode(context)


def share_weights(module: _Module) -> _Module:
    """A copy of a module that has the same parameter objects, and queues, buffers and other attributes of its own.

    Example:
        >>> original = nn.GRU(2, 2)
        >>> share_weights(original).weight_hh_l0 is original.weight_hh_l0
        True
    """
    # A LightningModule's Trainer is no part of its state.
    kept = [*module.parameters(), *(vars(part).get("_trainer") for part in module.modules())]
    with _DetachedCopies():
        return copy.deepcopy(module, {id(each): each for each in kept})


class _DetachedCopies(TorchFunctionMode):
    """Lets ``deepcopy`` take a hidden state that training has left attached to its graph."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
