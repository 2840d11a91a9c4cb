"""A Python script that turns into the command in its arguments."""

import os
import sys

os.execvp(sys.argv[1], sys.argv[1:])
