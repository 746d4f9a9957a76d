"""`python -m stand_in COMMAND ...` runs a command on the stand-in."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stand_in import machine

with tempfile.TemporaryDirectory() as root, machine.with_stand_in(Path(root)) as variables:
    variables["TORUS_CACHE_DIR"] = f"{root}/cache"
    sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables))
