"""The manual's links lead somewhere, and the names that it uses exist."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BUILD_FILES = ["cmake/*", "CMakeLists.txt", "Makefile", "scripts/*.sh", "tests/*/run"]
DEFINITIONS = ["include/**/*.h*", "src/**/*.rs", *BUILD_FILES]
NAME = re.compile(r"(?<!#)\b(?:pcoord|PCOORD)_\w*")


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page: Path, link: str) -> bool:
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


class References(unittest.TestCase):
    def test_links_lead_to_files_and_headings(self) -> None:
        for page in PAGES:
            with self.subTest(page.name):
                links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
                self.assertEqual([link for link in links if not leads_somewhere(page, link)], [])

    def test_a_broken_link_is_noticed(self) -> None:
        page = ROOT / "docs/errors.md"
        self.assertTrue(leads_somewhere(page, "#pcoord_err_limit"))
        self.assertFalse(leads_somewhere(page, "limits.md#pcoord_err_limit"))
        self.assertFalse(leads_somewhere(page, "gone.md"))

    def test_every_name_exists(self) -> None:
        files = [file for pattern in DEFINITIONS for file in ROOT.glob(pattern)]
        known = {name for file in files for name in NAME.findall(file.read_text())}
        for page in PAGES:
            with self.subTest(page.name):
                text = re.sub(r"\]\([^)]+\)", "", prose(page))
                # A name that ends in an underscore stands for a family.
                used = {name for name in NAME.findall(text) if not name.endswith("_")}
                self.assertEqual(used - known, set())

    def test_the_map_of_the_code_names_files_that_exist(self) -> None:
        named = re.findall(r"`([\w/]+\.rs|[\w/]+/)`", prose(ROOT / "docs/architecture.md"))
        paths = [f"{path}/" for top in ("src", "tests") for path in (ROOT / top).glob("**/*")]
        paths.append(f"{ROOT}/src/")
        self.assertGreater(len(named), 50)
        for name in named:
            self.assertTrue(any(path.endswith(f"/{name.rstrip('/')}/") for path in paths), name)

    def test_every_error_has_a_section(self) -> None:
        header = (ROOT / "include/pcoord.h").read_text()
        errors = re.findall(r"^#define (PCOORD_ERR_\w+)", header, re.MULTILINE)
        sections = re.findall(r"^## (PCOORD_\w+)", prose(ROOT / "docs/errors.md"), re.MULTILINE)
        self.assertTrue(errors)
        self.assertEqual(sections, errors)


if __name__ == "__main__":
    unittest.main()
