"""Finds the command to run and parses its arguments. Each command's module loads only when it is called."""

import argparse
import inspect
import io
import json
import sys
from collections import deque
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import get_args, get_type_hints

import jsonargparse

from lightning_vla_eval._arguments import InputError, instantiate, is_a
from lightning_vla_eval.report.escaping import printable

_PROGRAM = "lightning-vla-eval"
_COMMANDS = {
    "demo": "train MiniVLA on the tabletop with the callback, and print the best checkpoint's factored table",
    "fit": "train any LightningModule from a LightningCLI config",
    "evaluate": "score saved checkpoints on held-out data and on the test split",
    "select": "find the best of many checkpoints, with few rollouts or with no simulator",
    "watch": "follow a running job: evaluate each new checkpoint, draw its curves and keep the best",
    "report": "tables, figures and HTML from run folders, and a verdict on real trials",
    "doctor": "say which suites, GL backends and assets work on this machine",
    "profile": "show where a control step's time goes",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that the arguments name; by default those of this process."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(_PROGRAM, description="Evaluate vision-language-action policies.")
    parser.add_argument("--version", action="version", version=version(_PROGRAM))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(arguments[:1]).command
    home = "checkpoints" if name in ("evaluate", "select", "watch") else name
    command = getattr(import_module(f"lightning_vla_eval.cli.{home}"), name)
    sys.path.append(str(Path.cwd()))  # where a user's own modules are
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal's encoding lacks
    try:
        if name == "fit":  # LightningCLI parses for itself
            command(arguments)
        else:
            _call(command, spelled_out(command, arguments[1:]), f"{_PROGRAM} {name}")
    except KeyboardInterrupt:
        again = " Repeat the command to go on." if home == "checkpoints" else ""
        print(f"{_PROGRAM} {name}: interrupted.{again}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        is_of_a_file = isinstance(error, OSError) and error.filename
        if not (
            isinstance(error, InputError | ConnectionError) or is_a(error, "MisconfigurationException") or is_of_a_file
        ):
            raise  # an error in the user's own code needs its traceback
        sys.exit(f"{_PROGRAM} {name}: {printable(str(error))}")


def _call(command: Callable[..., object], arguments: list[str], program: str) -> None:
    """Call a command with its parsed arguments. jsonargparse's own ``CLI`` would keep ``--config`` for itself."""
    parser = jsonargparse.ArgumentParser(prog=program)
    parser.add_function_arguments(command, as_positional=True)
    command(**vars(instantiate(parser, parser.parse_args(arguments))))


def spelled_out(command: Callable[..., object], arguments: Sequence[str]) -> list[str]:
    """The arguments in jsonargparse's spelling: a bare flag is true, and several words fill a ``list[str]``.

    Example:
        >>> def report(paths: list[str], json: bool = False): ...
        >>> spelled_out(report, ["a", "--json", "b"])
        ['["a", "b"]', '--json=true']
    """
    hints = get_type_hints(command) | {"conditions": list[str]}  # which several commands take through **options
    flags = {f"--{name}" for name, hint in hints.items() if hint is bool}
    lists = {f"--{name}" for name, hint in hints.items() if list[str] in (hint, *get_args(hint))}
    waiting, positionals, options = deque(arguments), [], []
    while waiting:
        word = waiting.popleft()
        option, has_value, value = word.partition("=")
        if not word.startswith("-"):
            positionals.append(word)
        elif word in flags:
            options.append(f"{word}={waiting.popleft() if waiting and waiting[0] in ('true', 'false') else 'true'}")
        elif option in lists:
            values = [value] if has_value else []
            while waiting and not has_value and not waiting[0].startswith("-"):
                values.append(waiting.popleft())
            options += [option, *_as_list(values)]
        else:
            options += [word] if has_value or not waiting else [word, waiting.popleft()]
    parameters = inspect.signature(command).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    last = len(required) - 1
    if required and f"--{required[last]}" in lists:
        positionals[last:] = _as_list(positionals[last:])
    return [*positionals, *options]


def _as_list(words: list[str]) -> list[str]:
    is_written_out = len(words) == 1 and words[0].startswith("[") and words[0].endswith("]")
    return words if is_written_out or not words else [json.dumps(words, ensure_ascii=False)]
