"""`released` is the module libpcoord, on the library of the first release."""

import importlib.util
import os
from pathlib import Path
from unittest import mock

import libpcoord

RELEASED_BUILD = Path(__file__).resolve().parents[3] / ".tools/released"

released = importlib.util.module_from_spec(libpcoord.__spec__)
with mock.patch.dict(os.environ, PCOORD_BUILD=str(RELEASED_BUILD)):
    libpcoord.__spec__.loader.exec_module(released)
