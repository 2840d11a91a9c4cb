"""An installed prefix, after it has been moved."""

import ctypes
import re
import subprocess
import unittest

from consuming import ROOT, VERSION, ConsumerCase, exports, install_and_move, needed, run

C_RUNTIME = re.compile(r"(libc|libm|libdl|librt|libpthread|libutil|libgcc_s|ld-linux.*)\.so\.\d+")


class Install(ConsumerCase):
    def setUp(self):
        super().setUp()
        self.prefix = install_and_move(self.scratch)
        (self.library,) = self.prefix.glob("lib*/libpcoord.so.0")
        self.command = self.prefix / "bin/pcoord"

    def test_find_package(self):
        self.check_consumer(f"-DCMAKE_PREFIX_PATH={self.prefix}", f"-DWANTED_VERSION={VERSION}")

    def test_newer_version_is_refused(self):
        settings = f"-DCMAKE_PREFIX_PATH={self.prefix}", "-DWANTED_VERSION=999"
        self.assertIn(f"version: {VERSION}", self.configure(*settings, succeeds=False))

    def test_exports_are_the_headers_functions(self):
        header = re.sub(r"//.*", "", (self.prefix / "include/pcoord.h").read_text())
        declared = set(re.findall(r"\b(pcoord_\w+)\(", header))
        self.assertEqual(set(exports(self.library)), declared)

    def test_every_export_passes_the_panic_barrier(self):
        source = "".join(path.read_text() for path in (ROOT / "src/ffi").rglob("*.rs"))
        for name in exports(self.library):
            body = re.search(rf'extern "C" fn {name}\(.*?\n}}', source, re.S)[0]
            self.assertTrue(f'"{name}"' in body or "barrier::" in body, name)

    def test_library_is_small_and_needs_only_the_c_runtime(self):
        self.assertRegex(run("objdump", "-p", self.library), r"SONAME\s+libpcoord\.so\.0\n")
        for binary in self.library, self.command:
            self.assertEqual([name for name in needed(binary) if not C_RUNTIME.fullmatch(name)], [])
        run("strip", self.library)
        self.assertLess(self.library.stat().st_size, 8 << 20)

    def test_dlopen(self):
        library = ctypes.CDLL(str(self.library))
        library.pcoord_version.restype = ctypes.c_char_p
        self.assertEqual(library.pcoord_version().decode(), VERSION)

    def test_headers_compile_in_every_standard(self):
        program = self.scratch / "use.c"
        program.write_text(
            "#include HEADER\n"
            "int main(void) {\n"
            "  pcoord_pool_options_t options = PCOORD_OPTIONS(pcoord_pool_options_t);\n"
            "  return options.size == 0;\n"
            "}\n"
        )
        strict = "-fsyntax-only -Wall -Wextra -Werror -pedantic -Wshadow -Wconversion".split()
        for header, compiler, language, standards in [
            ("pcoord.h", "cc", "c", ["c99", "c11", "c17"]),
            ("pcoord.h", "c++", "c++", ["c++11", "c++14", "c++20"]),
            ("pcoord.hpp", "c++", "c++", ["c++17", "c++20"]),
        ]:
            for standard in standards:
                with self.subTest(header=header, standard=standard):
                    flags = f"-std={standard}", f"-DHEADER=<{header}>", f"-I{self.prefix}/include"
                    run(compiler, *strict, *flags, "-x", language, program)

    def test_help_and_manual(self):
        self.assertEqual(run(self.command, "--version"), f"pcoord {VERSION}\n")
        overview = run(self.command, "--help")
        self.assertIn("pcoord run -n 4", overview)
        listing = overview.split("Commands:\n")[1].split("\n\n")[0]
        names = set(re.findall(r"^  (\w+)", listing, re.M)) - {"help"}
        self.assertGreaterEqual(names, {"run", "serve", "status", "env"})
        for name in names:
            with self.subTest(name):
                self.assertIn("Example", run(self.command, name, "--help"))
                page = self.prefix / f"share/man/man1/pcoord-{name}.1"
                self.assertIn(".SH SYNOPSIS", page.read_text())

    def test_bash_completes_a_flag(self):
        script = self.prefix / "share/bash-completion/completions/pcoord"
        typing = (
            'source "$0"; COMP_WORDS=(pcoord run --max-r); COMP_CWORD=2; '
            '_pcoord pcoord --max-r run; echo "${COMPREPLY[@]}"'
        )
        output = subprocess.check_output(["bash", "-c", typing, script], text=True, timeout=60)
        self.assertIn("--max-restarts", output.split())


if __name__ == "__main__":
    unittest.main()
