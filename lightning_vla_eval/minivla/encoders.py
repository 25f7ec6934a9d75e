"""MiniVLA's encoders: one for the instruction, and three that find points in the scene."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.suites.tabletop.task import PUCKS, TABLE_HALF_WIDTH, VOCABULARY

_IMAGE, _TRUE_STATE = "observation.images.top", "observation.environment_state"
#: A halved image has _PIXELS on a side: _GRID patches of _SIDE pixels.
_PIXELS, _GRID, _SIDE = 32, 8, 4
_CHANNELS, _WIDTH = 8, 32


@lru_cache(maxsize=4096)
def _counts(sentence: str) -> Tensor:
    """How often each word of the vocabulary stands in the sentence."""
    words = sentence.lower().split()
    with torch.inference_mode(False):  # the cache also serves training
        return torch.tensor([words.count(word) for word in VOCABULARY], dtype=torch.float32)


class WordEncoder(nn.Module):
    """A learnt function of a sentence's word counts. A word that training never showed is ignored."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(len(VOCABULARY), width)

    def forward(self, sentences: Sequence[str]) -> Tensor:
        """``(B, width)``, for ``B`` sentences."""
        return self.embed(torch.stack([_counts(sentence) for sentence in sentences]).to(self.embed.weight))


def halved(images: Tensor) -> Tensor:
    """The images at half the size, scaled from [0, 1] to [-3, 1]."""
    # On a CPU, adding slices takes a ninth of avg_pool2d's time.
    rows = images[..., ::2, :] + images[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]).sub_(3)


def cell_centres(cells: int) -> Tensor:
    """``(cells * cells, 2)``, row by row, in [-1, 1] across the image, with x to the right and y up."""
    centres = (torch.arange(cells) + 0.5) * 2 / cells - 1
    return torch.cartesian_prod(-centres, centres).flip(1)


class KeypointEncoder(nn.Module):
    """Finds points in the image by a spatial softmax, whose queries come from the instruction."""

    grid: Tensor

    def __init__(self, text_width: int, points: int) -> None:
        super().__init__()
        self.colours = nn.Linear(3, _CHANNELS)
        self.queries = nn.Linear(text_width, points * _CHANNELS)
        self.register_buffer("grid", cell_centres(_PIXELS), persistent=False)

    def forward(self, observation: Mapping[str, Any], text: Tensor) -> Tensor:
        """``(B, points, 2)``, in [-1, 1] across the image, with x to the right and y up."""
        pixels = halved(observation[_IMAGE]).flatten(2)
        # A 1 x 1 convolution, which a CPU does faster as a matrix product.
        weight = self.colours.weight.expand(len(pixels), -1, -1)
        features = torch.baddbmm(self.colours.bias[:, None], weight, pixels).relu_()
        queries = self.queries(text).unflatten(1, (-1, _CHANNELS))
        return (4 * queries @ features).softmax(dim=2) @ self.grid


class PatchEncoder(nn.Module):
    """A transformer layer on 8 x 8 patches, read out by attention with queries from the instruction.

    The attention's values are points: each patch's centre plus a learnt offset. With freely learnt values, it does not
    find the pucks within this training budget.
    """

    centres: Tensor

    def __init__(self, text_width: int, points: int) -> None:
        super().__init__()
        self.stem = nn.Linear(3, _CHANNELS)
        self.embed = nn.Linear(_SIDE * _SIDE * _CHANNELS, _WIDTH)
        self.places = nn.Parameter(torch.zeros(_GRID * _GRID, _WIDTH))
        self.layer = nn.TransformerEncoderLayer(_WIDTH, 1, _WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.queries = nn.Linear(text_width, points * _WIDTH)
        self.offsets = nn.Linear(_WIDTH, points * 2)
        self.register_buffer("centres", cell_centres(_GRID), persistent=False)

    def forward(self, observation: Mapping[str, Any], text: Tensor) -> Tensor:
        """``(B, points, 2)``, in [-1, 1] across the image, with x to the right and y up."""
        pixels = halved(observation[_IMAGE]).reshape(-1, 3, _GRID, _SIDE, _GRID, _SIDE)
        patches = pixels.permute(0, 2, 4, 3, 5, 1).reshape(-1, _GRID * _GRID, _SIDE * _SIDE, 3)
        tokens = self.layer(self.embed(self.stem(patches).relu_().flatten(2)) + self.places)
        attention = (2 * self.queries(text).unflatten(1, (-1, _WIDTH)) @ tokens.mT).softmax(dim=2)
        votes = self.centres + self.offsets(tokens).unflatten(2, (-1, 2)).transpose(1, 2) / _GRID
        return (attention[..., None] * votes).sum(dim=2)


class OracleEncoder(nn.Module):
    """Reads the pucks' true positions. Which puck is meant, and which zone, it must still learn from the words."""

    def __init__(self, text_width: int, points: int) -> None:
        super().__init__()
        self.queries = nn.Linear(text_width, points * len(PUCKS))

    def forward(self, observation: Mapping[str, Any], text: Tensor) -> Tensor:
        """``(B, points, 2)``: mixtures of the pucks' positions, in [-1, 1] across the table."""
        if _TRUE_STATE not in observation:
            raise InputError(
                f"The oracle encoder reads {_TRUE_STATE}: give true_state=True to TabletopData and to Tabletop."
            )
        pucks = observation[_TRUE_STATE][:, -2 * len(PUCKS) :].unflatten(1, (-1, 2)) / TABLE_HALF_WIDTH
        return (4 * self.queries(text).unflatten(1, (-1, len(PUCKS)))).softmax(dim=2) @ pucks
