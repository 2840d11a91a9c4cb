"""The first release: `released` is the module libpcoord on its library."""

import importlib.util
import os
import subprocess
from pathlib import Path
from unittest import mock

import libpcoord

ROOT = Path(__file__).resolve().parents[3]
COMMIT = "069cad0afa670d339313dd78afa42de66e23e23c"
RELEASED_BUILD = ROOT / ".tools/released"
# In LD_PRELOAD, it takes the place of the library that a program was linked with.
RELEASED_LIBRARY = RELEASED_BUILD / "lib/libpcoord.so"

released = importlib.util.module_from_spec(libpcoord.__spec__)
with mock.patch.dict(os.environ, PCOORD_BUILD=str(RELEASED_BUILD)):
    libpcoord.__spec__.loader.exec_module(released)


def check_out(folder, *paths):
    """Puts these files and folders of the first release into the folder."""
    archive = subprocess.check_output(["git", "archive", COMMIT, *paths], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
