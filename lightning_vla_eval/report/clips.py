"""Episodes as animated GIFs, which need no video codec."""

import hashlib
import io
import json
import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_vla_eval.records import Episode, Evaluation
from lightning_vla_eval.records.lines import replacing

_LEAST_WIDTH = 256
_LINE_HEIGHT, _LETTER_WIDTH = 13, 6
_LAST_FRAME_MS = 1000


def episode_gif(episode: Episode, frames: Sequence[np.ndarray], frame_seconds: float) -> bytes:
    """A GIF of ``(H, W, 3)`` uint8 frames, captioned with the episode's instruction and outcome."""
    zoom = -(-_LEAST_WIDTH // frames[0].shape[1])
    height, width = zoom * frames[0].shape[0], zoom * frames[0].shape[1]
    lines = textwrap.wrap(episode.instruction, width // _LETTER_WIDTH - 1, max_lines=3)
    lines.append(f"episode {episode.episode}: {episode.outcome} after {episode.steps} steps")
    page = Image.new("RGB", (width, height + _LINE_HEIGHT * len(lines) + 6), "white")
    for index, line in enumerate(lines):
        text = line.encode("latin-1", "replace").decode("latin-1")  # all that the built-in font holds
        ImageDraw.Draw(page).text((4, height + 2 + _LINE_HEIGHT * index), text, "black", ImageFont.load_default())
    pages = []
    for frame in frames:
        page.paste(Image.fromarray(frame).resize((width, height), Image.Resampling.NEAREST))
        pages.append(page.quantize(method=Image.Quantize.FASTOCTREE))
    durations = [max(20, round(1000 * frame_seconds))] * (len(pages) - 1) + [_LAST_FRAME_MS]
    file = io.BytesIO()
    pages[0].save(file, "GIF", save_all=True, append_images=pages[1:], duration=durations, loop=0, optimize=False)
    return file.getvalue()


def save_clip(folder: str | os.PathLike[str], evaluation: Evaluation, episode: Episode, gif: bytes) -> None:
    """Store a failure's clip where ``report`` finds it. ``folder`` holds the evaluation's ``episodes.jsonl``."""
    path = _clip_path(folder, evaluation, episode)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(gif)


def saved_clips(folder: str | os.PathLike[str], evaluation: Evaluation) -> list[tuple[Episode, Path]]:
    """The evaluation's episodes that have a clip in ``folder``, each with its file."""
    files = set(_clip_folder(folder, evaluation).glob("*.gif"))
    failures = [episode for episode in evaluation.episodes if episode.outcome != "success"] if files else []
    return [(episode, file) for episode in failures if (file := _clip_path(folder, evaluation, episode)) in files]


def _clip_folder(folder: str | os.PathLike[str], evaluation: Evaluation) -> Path:
    return Path(folder) / "clips" / f"step_{int(evaluation.step)}"


def _clip_path(folder: str | os.PathLike[str], evaluation: Evaluation, episode: Episode) -> Path:
    # A digest, since names may hold anything. It covers the outcome, so a replay that ends otherwise gets a new file.
    identity = (evaluation.key, episode.order, episode.scene, episode.outcome, episode.steps)
    weights = [part for part in (evaluation.branch.id, evaluation.checkpoint) if part]  # format 1 has neither
    digest = hashlib.sha256(json.dumps([*identity, *weights]).encode()).hexdigest()[:12]
    label = re.sub(r"[^A-Za-z0-9_]+", "-", episode.condition)[:60]
    return _clip_folder(folder, evaluation) / f"{label}-{digest}.gif"
