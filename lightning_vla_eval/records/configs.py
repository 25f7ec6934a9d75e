"""The configs that ``fit`` saves in a run's folder: one for each branch, which its first line names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError

CONFIG_FILE = "config.yaml"
_HEADING = b"# Saved by lightning-vla-eval for the branch "


def class_and_arguments(section: dict[str, Any]) -> dict[str, Any]:
    """A config's model or data, as a recipe has it."""
    return {"class": str(section.get("class_path")).rpartition(".")[2], **(section.get("init_args") or {})}


def save_config(folder: Path, branch: str, text: str) -> None:
    """Save a branch's config as ``config.yaml``, or under a name of its own where there is one already."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"config_{branch}.yaml" if (folder / CONFIG_FILE).exists() else CONFIG_FILE
    (folder / name).write_bytes(_HEADING + f"{branch}\n{text}".encode())


def find_config(folders: Sequence[Path], branch: str | None, checkpoint: Path) -> Path:
    """A branch's own config in these folders, or else the first ``config.yaml`` that is no other branch's."""
    files = [
        file
        for folder in folders
        for file in (folder / f"config_{branch}.yaml", folder / CONFIG_FILE)
        if file.is_file()
    ]
    owners = {file: file.read_bytes().partition(b"\n")[0].partition(_HEADING)[2].strip().decode() for file in files}
    found = [file for file in files if branch and owners[file] == branch]
    found += [file for file in files if file.name == CONFIG_FILE and not (branch and owners[file])]
    if found:
        return found[0]
    cause = (
        f"{files[0]} was not saved with {checkpoint}"
        if files
        else f"There is no {CONFIG_FILE} in {' or '.join(map(str, dict.fromkeys(folders)))}"
    )
    raise InputError(
        f"{cause}. Name the model with --config FILE, or a function that loads it with --load my_module.load"
    )
