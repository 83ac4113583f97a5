"""The Python blocks of each page run in order, as one script. ``nox -s docs`` checks the links inside docs/."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def script_of(page):
    """All other lines are left blank, so that a traceback's line numbers are those of the page."""
    text, lines = page.read_text(encoding="utf-8"), []
    for block in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    return "\n".join(lines)


def packages_of(script):
    modules = set()
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {"torch" if module == "graphcap.torch" else module.partition(".")[0] for module in modules}


OUTSIDE_THE_SITE = sorted([*ROOT.glob("*.md"), *ROOT.glob("examples/*.md")])
MANUAL = [*OUTSIDE_THE_SITE, *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [page for page in MANUAL if script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_page_runs(page, tmp_path):
    script = script_of(page)
    if missing := sorted(name for name in packages_of(script) if importlib.util.find_spec(name) is None):
        pytest.skip(f"needs {', '.join(missing)}")
    path = tmp_path / f"page_{page.stem.replace('-', '_')}.py"  # Warp reads a kernel's source from its file
    path.write_text(script, encoding="utf-8")
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_outside_the_site_lead_somewhere():
    broken = []
    for page in OUTSIDE_THE_SITE:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {name}#{anchor}")
    assert broken == []


def test_the_files_that_are_named_without_a_link_exist():
    """A page of the site cannot link to a file outside docs/, and neither can a message or a docstring to a page."""
    named = r"(?<![\w/.-])(?:docs|examples|benchmarks)/[\w/-]+\.(?:md|py)\b"
    files = [*ROOT.glob("docs/**/*.md"), *ROOT.glob("graphcap/**/*.py")]
    found = {name for file in files for name in re.findall(named, file.read_text(encoding="utf-8"))}
    assert found
    assert sorted(name for name in found if not (ROOT / name).exists()) == []


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_source_files_that_a_page_names_exist(page):
    files = [
        f"/{path.relative_to(ROOT).as_posix()}"
        for folder in ("graphcap", "tests", "benchmarks", "examples")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"[\w/]+\.py\b", (ROOT / page).read_text(encoding="utf-8"))
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in [*files, "/noxfile.py"])] == []
