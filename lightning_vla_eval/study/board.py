"""Adds a watcher's results to the TensorBoard run that training writes."""

from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from lightning_vla_eval.analysis import score_records
from lightning_vla_eval.analysis.results import listed
from lightning_vla_eval.callback.tensorboard import Panels, add_wilson_bands
from lightning_vla_eval.report.clips import clip_path
from lightning_vla_eval.sim import Evaluation, records


def log_folder(run: Path) -> Path:
    """The one folder at or under ``run`` that training logs to."""
    for sign in ("events.out.tfevents.*", "config.yaml", "hparams.yaml"):
        folders = {file.parent for file in run.rglob(sign)}
        if len(outermost := sorted(each for each in folders if folders.isdisjoint(each.parents))) > 1:
            raise ValueError(f"{run} holds several runs: {listed(outermost)}. Watch one of them.")
        if outermost:
            return outermost[0]
    return run


class Board:
    """Writes an event file of its own into ``folder``. Close it."""

    def __init__(self, folder: Path, name: str | None) -> None:
        self._folder, self._prefix = folder, f"{name}/" if name else ""
        self._writer = SummaryWriter(str(folder), filename_suffix=".watch")
        self._has_layout = False

    def close(self) -> None:
        self._writer.close()

    def write(self, step: int, values: Mapping[str, float], evaluation: Evaluation | None, clips: Path) -> None:
        """``clips`` is the folder of the evaluation's records."""
        held_out, rollouts = (self._prefix_for(name) for name in (score_records.FILE_NAME, records.FILE_NAME))
        tags = {(rollouts if key.startswith("rollout/") else held_out) + key: value for key, value in values.items()}
        for tag, value in tags.items():
            self._writer.add_scalar(tag, value, step)
        if evaluation:
            if not self._has_layout and rollouts == self._prefix:  # a run has one layout in all
                add_wilson_bands([self._writer], tags)
                self._has_layout = True
            panels = Panels([self._writer], rollouts, step)
            panels.factored(evaluation)
            for episode in evaluation.episodes:
                if episode.outcome != "success" and (clip := clip_path(clips, evaluation, episode)).exists():
                    panels.failure(episode, clip.read_bytes())
        self._writer.flush()

    def _prefix_for(self, records_name: str) -> str:
        """Where training draws these curves too, ours stand apart: TensorBoard would drop its later points."""
        return f"watch/{self._prefix}" if (self._folder / records_name).exists() else self._prefix
