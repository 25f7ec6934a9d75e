from graphlib import TopologicalSorter

import pytest

from tests.toys import run_python


def test_the_metrics_load_no_simulator_and_importing_changes_no_global_state():
    source = """
import os, sys, lightning_vla_eval, lightning_vla_eval.suites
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
