"""``lightning-vla-eval fit``."""

import argparse
import pkgutil
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import yaml

from lightning_vla_eval._arguments import lightning_namespace
from lightning_vla_eval.callback.save_config import SaveConfig


def fit(arguments: list[str]) -> None:
    """Run LightningCLI, with the model and the data named by ``class_path``."""
    namespace = _namespace(arguments)
    # LightningCLI warns where it is handed arguments that the command line holds too.
    given = None if arguments == sys.argv[1:] else arguments
    import_module(f"{namespace}.cli").LightningCLI(
        import_module(namespace).LightningModule,
        subclass_mode_model=True,
        args=given,
        save_config_callback=SaveConfig,
    )


def _namespace(arguments: list[str]) -> str:
    """The namespace of Lightning that the arguments' model is written in."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--model", "--model.class_path")
    with suppress(Exception):  # LightningCLI will say what is wrong
        given = parser.parse_known_args(arguments)[0]
        configs = [yaml.safe_load(Path(file).read_bytes()) for file in reversed(given.config)]
        model = given.model or next(
            each["model"]["class_path"] for each in configs if "class_path" in each.get("model", ())
        )
        return lightning_namespace(pkgutil.resolve_name(model))
    return "lightning.pytorch"
