"""What FlowPolicy and SamplerPolicy share: one encoding, and the samples folded into the batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vla_eval._checks import check_count
from lightning_vla_eval.policy.batches import leaves, repeat_rows, row_count
from lightning_vla_eval.policy.networks import dtype_of, networks_behind


class HeadAdapter(ABC):
    """A policy made of an optional encoder and a head that draws one chunk for each row of its context."""

    def __init__(
        self,
        head: Callable[..., Tensor],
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
        self._dtypes: dict[torch.dtype | None, torch.dtype | None] = {}

    def networks(self) -> list[nn.Module]:
        return self._networks

    def encode(self, observation: Any) -> Any:
        return observation if self._encode is None else self._encode(observation)

    def sample_chunks(self, context: Any, num_samples: int, noise: Tensor | None = None) -> Tensor:
        """Draw ``(B, S, H, A)``. ``noise`` is ``(B, S, *noise_shape)``, and is drawn afresh where it is left out."""
        check_count("num_samples", num_samples)
        noise = self._checked_noise(context, num_samples, noise)
        rows = row_count(context) if self._fold and num_samples > 1 else None
        if rows is not None and (noise is None or len(noise) == rows):
            chunks = self._draw(repeat_rows(context, num_samples), None if noise is None else noise.flatten(0, 1))
            if len(chunks) != rows * num_samples:
                raise ValueError(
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
        # Looking at every weight takes long, so the first tells whether the model has been cast since.
        first = next((weight.dtype for network in self._networks for weight in network.parameters()), None)
        if first not in self._dtypes:
            self._dtypes[first] = dtype_of(self._networks)
        # Lightning's "-true" precisions set the default type during a forward pass.
        return self._dtypes[first] or torch.get_default_dtype()

    def _checked_noise(self, context: Any, num_samples: int, noise: Tensor | None) -> Tensor | None:
        if self.noise_shape is None:
            if noise is not None:
                raise ValueError("This policy takes no noise: give it a noise_shape.")
            return None
        shape = (num_samples, *self.noise_shape)
        if noise is None:
            first = next((leaf for _, leaf in leaves(context) if isinstance(leaf, Tensor) and leaf.ndim), None)
            if first is None:
                raise ValueError("The context holds no tensor that shows the batch's size: pass noise.")
            return torch.randn(len(first), *shape, device=first.device, dtype=torch.float32)
        if noise.shape[1:] != shape:
            raise ValueError(f"Expected noise of shape (B, {', '.join(map(str, shape))}), got {tuple(noise.shape)}.")
        return noise
