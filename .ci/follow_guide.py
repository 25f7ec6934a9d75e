"""Follows a guide in the working folder: writes the files that it shows, and runs its commands."""

import re
import subprocess
import sys
from pathlib import Path

for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", Path(sys.argv[1]).read_text(), re.M | re.S):
    if kind in ("yaml", "csv"):
        name, content = block.removeprefix("# ").split("\n", 1)
        Path(name).write_text(content)
    elif kind == "bash":
        subprocess.run(["bash", "-ec", block], check=True)
