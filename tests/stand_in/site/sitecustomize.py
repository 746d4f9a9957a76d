"""Has every Python process look for chips on the made-up machine."""

import os
from pathlib import Path

from _torus_startup import hardware

hardware.ROOT = Path(os.environ["STAND_IN_ROOT"])
