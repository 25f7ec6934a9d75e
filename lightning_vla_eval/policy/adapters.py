"""Adapters that make a Policy from a velocity field or from any function that draws a chunk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vla_eval._arguments import InputError, check_choice, check_count
from lightning_vla_eval.policy.batches import leaves, repeat_rows, row_count
from lightning_vla_eval.policy.protocol import dtype_of, from_numpy, networks_behind

ActionMap = Callable[[Tensor, Any], Tensor]


class HeadAdapter(ABC):
    """The base of :class:`FlowPolicy` and :class:`SamplerPolicy`, which document its arguments.

    It is a policy made of an optional encoder, and a head that draws one chunk for each row of the encoder's output.
    """

    def __init__(
        self,
        head: Callable[..., Any],
        encode: Callable[[Any], Any] | None,
        noise_shape: Sequence[int] | None,
        history: int,
        fold: bool,
    ) -> None:
        check_count("history", history)
        if noise_shape is not None:
            if not isinstance(noise_shape, Sequence):
                raise TypeError(f"noise_shape must be a tuple such as (H, A), got {noise_shape!r}.")
            for size in noise_shape:
                check_count("Each size in noise_shape", size)
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.history = history
        self._head, self._encode, self._fold = head, encode, fold
        self._networks = networks_behind(head, encode)
        self._first_weight = next((weight for network in self._networks for weight in network.parameters()), None)
        self._dtypes: dict[torch.dtype | None, torch.dtype | None] = {}

    def networks(self) -> list[nn.Module]:
        """The modules behind the head and the encoder."""
        return self._networks

    def encode(self, observation: Any) -> Any:
        """Run the encoder once on a batch of observations. Without one, the context is the observation."""
        return observation if self._encode is None else self._encode(observation)

    def sample_chunks(self, context: Any, num_samples: int, noise: Tensor | None = None) -> Tensor:
        """Draw chunks of actions.

        Args:
            context: what :meth:`encode` returned for ``B`` observations.
            num_samples: ``S``, the draws for each observation.
            noise: ``(B, S, *noise_shape)``; by default drawn from torch's global RNG.

        Returns:
            ``(B, S, H, A)``: chunks of ``H`` steps of ``A`` values.
        """
        check_count("num_samples", num_samples)
        noise = self._checked_noise(context, num_samples, noise)
        rows = row_count(context) if self._fold and num_samples > 1 else None
        if rows is not None and (noise is None or len(noise) == rows):
            chunks = self._draw(repeat_rows(context, num_samples), None if noise is None else noise.flatten(0, 1))
            if len(chunks) != rows * num_samples:
                raise InputError(
                    f"Expected a chunk for each of the context's {rows * num_samples} rows, got {tuple(chunks.shape)}. "
                    "If the context's first dimension is not the batch, pass fold=False."
                )
            return chunks.unflatten(0, (rows, num_samples))
        draws = [
            self._draw(context, None if noise is None else noise[:, index].contiguous()) for index in range(num_samples)
        ]
        return torch.stack(draws, dim=1)

    @abstractmethod
    def _draw(self, context: Any, noise: Tensor | None) -> Tensor:
        """One chunk for each row."""

    def _input_dtype(self) -> torch.dtype:
        # Cached, as reading every weight is slow. The first weight's type shows whether the model has been cast.
        first = None if self._first_weight is None else self._first_weight.dtype
        if first not in self._dtypes:
            self._dtypes[first] = dtype_of(self._networks)
        # Lightning's "-true" precisions set the default type during a forward pass.
        return self._dtypes[first] or torch.get_default_dtype()

    def _checked_noise(self, context: Any, num_samples: int, noise: Tensor | None) -> Tensor | None:
        if self.noise_shape is None:
            if noise is not None:
                raise InputError("This policy takes no noise: give it a noise_shape.")
            return None
        shape = (num_samples, *self.noise_shape)
        if noise is None:
            first = next((leaf for _, leaf in leaves(context) if isinstance(leaf, Tensor) and leaf.ndim), None)
            if first is None:
                raise InputError("The context holds no tensor that shows the batch's size: pass noise.")
            return torch.randn(len(first), *shape, device=first.device, dtype=torch.float32)
        if noise.shape[1:] != shape:
            raise InputError(f"Expected noise of shape (B, {', '.join(map(str, shape))}), got {tuple(noise.shape)}.")
        return noise


class FlowPolicy(HeadAdapter):
    """A :class:`Policy` for a flow-matching head: it integrates a velocity field from noise to a chunk of actions.

    Sampling starts from ``x = noise`` and takes ``steps`` Euler steps, ``x <- x + dt * velocity(context, x, t)``, with
    ``dt = 1 / steps`` from ``t = 0`` under ``"noise_at_zero"``, and ``dt = -1 / steps`` from ``t = 1`` under
    ``"noise_at_one"``. The policy also gives the terms of the velocity loss, through :meth:`velocities`.

    Args:
        velocity: ``velocity(context, x, t)``, with ``x`` of shape ``(N, *noise_shape)`` and ``t`` of shape ``(N,)``.
            It returns a tensor of ``x``'s shape.
        noise_shape: one chunk's shape in the model's space, usually ``(H, A)``: ``H`` steps of ``A`` values.
        convention: ``"noise_at_zero"``: ``x_t = (1 - t) noise + t action``, and the target is ``action - noise``.
            ``"noise_at_one"`` (pi0, SmolVLA): ``x_t = t noise + (1 - t) action``, and the target is ``noise - action``.
        encode: ``encode(observation) -> context``, run once for all samples. By default the identity.
        steps: the number of Euler steps.
        time_quantile: maps uniform draws to the training distribution of ``t`` (its inverse CDF).
            Beta(1.5, 1) is ``lambda u: u ** (1 / 1.5)``.
        to_model: ``to_model(actions, context)`` normalises, pads or makes relative. Row i of the actions belongs
            to row i of the context.
        from_model: ``from_model(x, context)`` undoes that. Give both maps or neither.
        history: how many consecutive control steps an observation holds.
        fold: as in :class:`SamplerPolicy`.

    Example:
        >>> def towards(goal, x, t):
        ...     return (goal[:, None] - x) / (1 - t[:, None, None])
        >>> policy = FlowPolicy(towards, noise_shape=(1, 2), convention="noise_at_zero")
        >>> policy.sample_chunks(torch.tensor([[3.0, 4.0]]), num_samples=1).round()
        tensor([[[[3., 4.]]]])
    """

    def __init__(
        self,
        velocity: Callable[[Any, Tensor, Tensor], Tensor],
        *,
        noise_shape: Sequence[int],
        convention: Literal["noise_at_zero", "noise_at_one"],
        encode: Callable[[Any], Any] | None = None,
        steps: int = 10,
        time_quantile: Callable[[Tensor], Tensor] | None = None,
        to_model: ActionMap | None = None,
        from_model: ActionMap | None = None,
        history: int = 1,
        fold: bool = True,
    ) -> None:
        check_choice("convention", convention, ("noise_at_zero", "noise_at_one"))
        check_count("steps", steps)
        if noise_shape is None:
            raise TypeError("noise_shape must be a tuple such as (H, A), got None.")
        if (to_model is None) != (from_model is None):
            raise InputError("Give to_model and from_model together: samples need one, the velocity loss the other.")
        super().__init__(velocity, encode, noise_shape, history, fold)
        self.convention, self.steps = convention, steps
        self._is_padded: bool | None = None
        self._time_quantile, self._to_model, self._from_model = time_quantile, to_model, from_model

    def velocities(
        self, context: Any, actions: Tensor, noise: Tensor, quantile: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Predict the velocity at one point on each path between noise and a demonstrated chunk.

        Args:
            context: what :meth:`encode` returned for ``B`` observations.
            actions: the demonstrated chunks, ``(B, H, A)``.
            noise: ``(B, *noise_shape)``.
            quantile: ``(B,)`` in [0, 1). ``time_quantile`` maps it to ``t``.
            mask: of the actions' shape, and True where an action counts.

        Returns:
            The arguments of ``VelocityLoss.update``: predicted velocity, target velocity and mask. Dimensions that
            ``to_model`` adds as zeros are left out.
        """
        known = actions if mask is None else _fill_masked(actions, mask)
        clean = known if self._to_model is None else self._to_model(known, context)
        if clean.shape != noise.shape:
            raise InputError(
                f"Expected actions of noise_shape {self.noise_shape} in the model's space, "
                f"got {tuple(clean.shape[1:])}. Correct noise_shape, or map the actions with to_model."
            )
        t = quantile if self._time_quantile is None else self._time_quantile(quantile)
        start, end = (noise, clean) if self.convention == "noise_at_zero" else (clean, noise)
        target = end - start
        x = start + t.reshape(-1, *[1] * (noise.ndim - 1)) * target
        predicted = self._velocity(context, x, t, self._input_dtype())
        if actions.shape == target.shape:
            return predicted, target, mask
        if self._is_padded is None:
            self._is_padded = _is_zero_padded(clean, actions.shape)
        if self._is_padded:
            unpadded = tuple(slice(size) for size in actions.shape)
            return predicted[unpadded], target[unpadded], mask
        # In a space of another form no value matches an action's, so only whole steps or examples can be masked.
        shared = 2 if min(actions.ndim, target.ndim) > 2 and actions.shape[1] == target.shape[1] else 1
        return predicted, target, None if mask is None else mask.flatten(shared).any(dim=shared)

    def _draw(self, context: Any, noise: Tensor | None) -> Tensor:
        dtype = self._input_dtype()
        # Summed in at least float32, as half precision would lose the small steps.
        x = cast(Tensor, noise).to(torch.promote_types(dtype, torch.float32))
        start, step = (0.0, 1 / self.steps) if self.convention == "noise_at_zero" else (1.0, -1 / self.steps)
        for index in range(self.steps):
            t = x.new_full((len(x),), start + index * step)
            x = torch.add(x, self._velocity(context, x, t, dtype), alpha=step)
        return x if self._from_model is None else self._from_model(x, context)

    def _velocity(self, context: Any, x: Tensor, t: Tensor, dtype: torch.dtype) -> Tensor:
        velocity = self._head(context, x.to(dtype), t.to(dtype))
        if not isinstance(velocity, Tensor) or velocity.shape != x.shape:
            got = tuple(velocity.shape) if isinstance(velocity, Tensor) else type(velocity).__name__
            raise InputError(f"velocity must return a tensor of x's shape {tuple(x.shape)}, got {got}.")
        return velocity


class SamplerPolicy(HeadAdapter):
    """A :class:`Policy` for any function that draws a chunk of actions: a diffusion, token or regression head.

    Args:
        sample: ``sample(context)``, or ``sample(context, noise)`` where ``noise_shape`` is given. For a context of
            ``N`` rows it returns ``(N, H, A)``: one chunk of ``H`` steps of ``A`` values each, in the env's units,
            as a tensor or a NumPy array.
        encode: ``encode(observation) -> context``, run once for all samples. By default the identity.
        noise_shape: the shape of one draw's standard normal noise. Explicit noise makes a draw independent of its
            batch.
        history: how many consecutive control steps an observation holds.
        fold: fold the samples into the batch dimension, and so draw them all in one call. That needs a context of
            plain tensors with a leading batch dimension: any other gets one call for each sample.

    Example:
        >>> policy = SamplerPolicy(lambda context, noise: context[:, None] + noise, noise_shape=(8, 2))
        >>> policy.sample_chunks(policy.encode(torch.zeros(5, 2)), num_samples=3).shape
        torch.Size([5, 3, 8, 2])
    """

    def __init__(
        self,
        sample: Callable[..., Tensor | np.ndarray],
        *,
        encode: Callable[[Any], Any] | None = None,
        noise_shape: Sequence[int] | None = None,
        history: int = 1,
        fold: bool = True,
    ) -> None:
        super().__init__(sample, encode, noise_shape, history, fold)

    def _draw(self, context: Any, noise: Tensor | None) -> Tensor:
        chunks = self._head(context) if noise is None else self._head(context, noise.to(self._input_dtype()))
        chunks = from_numpy(chunks)
        if not isinstance(chunks, Tensor):
            raise TypeError(f"sample must return a tensor or array of shape (N, H, A), got {type(chunks).__name__}.")
        return chunks


def _is_zero_padded(values: Tensor, shape: torch.Size) -> bool:
    """Whether ``values`` is a tensor of ``shape`` with zeros appended."""
    if values.ndim != len(shape) or any(size > whole for size, whole in zip(shape, values.shape, strict=True)):
        return False
    return bool(values.count_nonzero() == values[tuple(map(slice, shape))].count_nonzero())


def _fill_masked(actions: Tensor, mask: Tensor) -> Tensor:
    """Repeat the last counted step over masked ones, as datasets pad: the network must not see what was there."""
    steps = torch.arange(actions.shape[1], device=actions.device).reshape(-1, *[1] * (actions.ndim - 2))
    last_counted = (steps * mask).cummax(dim=1).values
    return actions.where(mask, 0).gather(1, last_counted)
