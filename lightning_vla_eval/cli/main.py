"""Finds the command to run. Each lives in its own module, which loads only when it is called."""

import argparse
import io
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import jsonargparse

from lightning_vla_eval._parsing import instantiate
from lightning_vla_eval.cli.arguments import spelled_out
from lightning_vla_eval.report.escaping import printable

_PROGRAM = "lightning-vla-eval"
_COMMANDS = {
    "demo": "train MiniVLA on the tabletop with the callback, and print the best checkpoint's factored table",
    "fit": "train any LightningModule from a LightningCLI config",
    "evaluate": "score saved checkpoints on held-out data and on the test split",
    "select": "find the best of many checkpoints with few rollouts",
    "watch": "follow a running job: evaluate each new checkpoint, draw its curves and keep the best",
    "report": "tables, figures and HTML from run folders or result files",
    "doctor": "say which suites, GL back ends and assets work on this machine",
    "profile": "show where a control step's time goes",
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(_PROGRAM, description="Evaluate vision-language-action policies.")
    parser.add_argument("--version", action="version", version=version(_PROGRAM))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(arguments[:1]).command
    command = getattr(import_module(f"lightning_vla_eval.cli.{name}"), name)
    sys.path.append(str(Path.cwd()))  # where a user's own modules are
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    try:
        if name == "fit":  # LightningCLI parses for itself
            command(arguments)
        else:
            _call(command, spelled_out(command, arguments[1:]), f"{_PROGRAM} {name}")
    except (ValueError, OSError) as error:
        if not _is_refusal(error):
            raise
        sys.exit(f"{_PROGRAM} {name}: {printable(str(error))}")


def _call(command: Callable[..., object], arguments: list[str], program: str) -> None:
    """As jsonargparse's ``CLI`` does, but it would keep ``--config`` for itself."""
    parser = jsonargparse.ArgumentParser(prog=program)
    parser.add_function_arguments(command, as_positional=True)
    command(**vars(instantiate(parser, parser.parse_args(arguments))))


def _is_refusal(error: Exception) -> bool:
    """Whether the message says it all. An error in the user's own code needs its traceback."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    names_a_file = isinstance(error, OSError) and error.filename is not None
    return names_a_file or frame.f_globals.get("__name__", "").startswith("lightning_vla_eval.")
