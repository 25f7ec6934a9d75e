import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.toys import run_python


def test_the_metrics_load_no_simulator_and_importing_changes_no_global_state():
    source = """
import os, sys, lightning_vla_eval, lightning_vla_eval.suites
for package in (lightning_vla_eval, lightning_vla_eval.suites):
    assert [name for name in dir(package) if name[0] != "_"] == sorted(package.__all__)
assert not {"torch", "mujoco", "numpy"} & sys.modules.keys()
import numpy, torch
def state():
    settings = dict(os.environ), torch.get_num_threads(), torch.get_float32_matmul_precision()
    return settings, torch.get_rng_state().tolist()
import torchmetrics
before = state()
from lightning_vla_eval import EnergyScore, FlowPolicy
assert not {"mujoco", "lightning", "pytorch_lightning"} & sys.modules.keys()
from lightning_vla_eval import *
assert state() == before
"""
    run_python("-c", source)


def test_no_two_modules_import_each_other_even_for_their_types():
    graph = pytest.importorskip("grimp").build_graph("lightning_vla_eval", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100  # it raises on a cycle


def test_the_declared_dependencies_are_the_imported_ones():
    grimp, tomllib = pytest.importorskip("grimp"), pytest.importorskip("tomllib")
    graph = grimp.build_graph("lightning_vla_eval", include_external_packages=True, cache_dir=None)
    of_extras = {"gymnasium", "lerobot", "transformers", "libero", "robosuite", "msgpack", "websockets"}
    imported = {name.split(".")[0] for name in graph.modules} - {"lightning_vla_eval", *sys.stdlib_module_names}
    homes = packages_distributions()
    needed = {homes[name][0].lower().replace("_", "-") for name in imported - of_extras}
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert needed | {"openpyxl"} == {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
