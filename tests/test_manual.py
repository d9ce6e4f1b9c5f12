"""Every Python block of the manual runs, a page's blocks in order, and every link leads somewhere."""

import ast
import asyncio
import os
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tests.support.processes import CONTEXT

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "examples").rglob("README.md")), *DOCS]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A block with a title is a file that the reader saves. The page may import it, and its tests run after the page.
FILE = re.compile(r'^```python title="(.*?)"\n(.*?)^```', re.DOTALL | re.MULTILINE)
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run_page(folder, env):
    """Run page.py as a program that may await at its top level, with its errors in errors.txt."""
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT), 2)
    sys.path.insert(0, "")
    main = sys.modules["__main__"] = ModuleType("__main__")
    code = compile(text_of(Path("page.py")), "page.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if running := eval(code, vars(main)):
        asyncio.run(running)
    for path in Path().glob("test_*.py"):
        for name, test in runpy.run_path(str(path)).items():
            if name.startswith("test_"):
                test()


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(text_of(page))], ids=name_of)
def test_blocks_run(page, tmp_path, request):
    code = "\n".join(BLOCK.findall(text_of(page)))
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    for name, text in FILE.findall(text_of(page)):
        (tmp_path / name).write_text(text, encoding="utf-8")
    env = {key: value for key, value in os.environ.items() if not key.startswith(("PLAIT_", "OPENAI_"))}
    if "TEMPORAL_ADDRESS" in code:
        env["TEMPORAL_ADDRESS"] = request.getfixturevalue("temporal_address")
    child = CONTEXT.Process(target=run_page, args=(tmp_path, env))
    child.start()
    try:
        child.join()
    finally:
        child.kill()
    assert child.exitcode == 0, text_of(tmp_path / "errors.txt")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", FENCED.sub("", text_of(page))):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", text_of(PAGES[0])))
    assert listed == {name_of(page) for page in DOCS}
