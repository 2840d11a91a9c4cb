"""Builds the first release's examples, each at most once in each way."""

import atexit
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from first_release import RELEASED_BUILD, ROOT, check_out
from libpcoord import BUILD

SCRATCH = Path(tempfile.mkdtemp(prefix="pcoord-released-"))
atexit.register(shutil.rmtree, SCRATCH)
check_out(SCRATCH, "c_examples", "include", "cmake/pcoord.pc.in")

TORCH = ROOT / ".tools/torch"
# What an example needs beside pcoord.
FLAGS = {
    "torch_train.cpp": [
        "-std=c++20",
        "-DUSE_C10D_GLOO",
        f"-isystem{TORCH}/include",
        f"-isystem{TORCH}/include/torch/csrc/api/include",
    ]
}
LIBRARIES = {
    "jpeg_loader.c": ["-lturbojpeg"],
    "gloo_allreduce.cpp": ["-lgloo"],
    "torch_train.cpp": [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"],
}

_private = re.search(r"^Libs.private:(.*)", (SCRATCH / "cmake/pcoord.pc.in").read_text(), re.M)[1]
_run_on_todays = f"-Wl,-rpath,{BUILD}/lib"
# The headers, and the link line that the first release's manual gave.
WAYS = {
    "as_released": (SCRATCH / "include", [f"-L{RELEASED_BUILD}/lib", "-lpcoord", _run_on_todays]),
    "shared": (ROOT / "include", [f"-L{BUILD}/lib", "-lpcoord", _run_on_todays]),
    "static": (ROOT / "include", [f"-L{BUILD}/lib", "-l:libpcoord.a", *_private.split()]),
}


def _run_compiler(source, *words):
    compiler = ["cc", "-std=gnu11"] if source.endswith(".c") else ["c++", "-std=gnu++17"]
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", *words], check=True)


@functools.cache
def _generated():
    """The folder of digits.inc, which the release's own CMake code writes."""
    script = SCRATCH / "embed.cmake"
    script.write_text(
        "function(target_include_directories)\nendfunction()\n"
        f"set(PROJECT_BINARY_DIR {SCRATCH})\n"
        f"include({SCRATCH}/c_examples/data/embed.cmake)\npcoord_embed_digits(none)\n"
    )
    subprocess.run(["cmake", "-P", script], check=True)
    return SCRATCH / "generated"


@functools.cache
def _compiled(source, headers):
    output = Path(tempfile.mkdtemp(dir=SCRATCH), "example.o")
    flags = *FLAGS.get(source, []), f"-I{headers}", f"-I{_generated()}"
    _run_compiler(source, *flags, "-c", SCRATCH / "c_examples" / source, "-o", output)
    return output


@functools.cache
def built(source, way):
    headers, libraries = WAYS[way]
    program = SCRATCH / way / Path(source).stem
    program.parent.mkdir(exist_ok=True)
    others = LIBRARIES.get(source, [])
    _run_compiler(source, _compiled(source, headers), "-o", program, *libraries, *others, "-lm")
    return program
