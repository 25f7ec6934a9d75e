import logging

# Imported before xdist does so from two threads at once, to rebuild two workers' warnings, and deadlocks.
import lightning.pytorch  # noqa: F401
import pytest

# Lightning's advice and its own deprecations would bury the warnings that tests look for.
NOISE = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*LeafSpec",
    ".*exists and is not empty",
)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for namespace in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(namespace).setLevel(logging.ERROR)


def pytest_configure(config):
    for message in NOISE:
        config.addinivalue_line("filterwarnings", f"ignore:{message}")
