"""Lists the user's own source files that a process has imported."""

import sys
import sysconfig
from pathlib import Path
from typing import Any


def source_files() -> dict[str, Path]:
    """The file of each loaded module that is the user's own, by the module's name."""
    installed = (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")),
        str(Path(__file__).parents[1]) + "/",
    )
    # Not getattr, which would make a lazy module import.
    files: dict[str, Any] = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()
    }
    own = {
        name: Path(file)
        for name, file in files.items()
        if isinstance(file, str) and not file.startswith(installed) and "-packages" not in file
    }
    return {name: file for name, file in own.items() if file.suffix == ".py" and file.is_file()}
