"""Runs every Python block in the README and docs. A page's blocks share one namespace; `#>` marks printed lines."""

import ast
import asyncio
import inspect
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import pytest

from support import NOTHING_MAY_SKIP, needs, needs_autogen_07
from support.redis_server import BINARY, RedisServer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REQUIRES = {
    "agent-framework.md": needs("agent_framework"),
    "langchain.md": needs("langchain"),
    "openai-agents.md": needs("agents"),
    "pydantic-ai.md": needs("pydantic_ai"),
    "budgets.md": pytest.mark.skipif(not BINARY and not NOTHING_MAY_SKIP, reason="needs redis-server"),
    "README.md": needs("openai"),
    "inside-a-call.md": needs("openai"),
    "actions.md": needs("openai"),
    "operating.md": needs("pydantic_settings"),
    "resuming.md": needs("openai"),
    "stop-when.md": needs("openai"),
    "group-chats.md": needs("agent_framework_orchestrations"),
    "guide.md": needs("genai_prices"),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def redis_url(page, monkeypatch):
    with ExitStack() as stack:
        if "REDIS_URL" in page.read_text(encoding="utf-8"):
            monkeypatch.setenv("REDIS_URL", stack.enter_context(RedisServer()).url)
        yield


@needs_autogen_07
@pytest.mark.usefixtures("redis_url")
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=REQUIRES.get(page.name, ())) for page in PAGES if blocks(page, "python")],
)
def test_python_blocks(page, capsys):
    namespace = {"__name__": "__main__"}
    loop = asyncio.new_event_loop()
    try:
        for block in blocks(page, "python"):
            result = eval(compile(block, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
            if inspect.iscoroutine(result):
                loop.run_until_complete(result)
            assert capsys.readouterr().out.splitlines() == re.findall(r"#> (.*)", block), block
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


@needs("genai_prices")
@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page, "console")], ids=lambda _: "")
def test_console_blocks(block):
    command, _, printed = block.partition("\n")
    program, *arguments = shlex.split(command.removeprefix("$ "))
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr, done.returncode) == (printed, "", 0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize(
    "module",
    [
        "stopwhen",
        "stopwhen.base",
        "stopwhen.conditions",
        "stopwhen.messages",
        "stopwhen.testing",
        "stopwhen.integrations.redis",
    ],
)
def test_the_reference_names_everything_public(module):
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in import_module(module).__all__ if not re.search(rf"\b{name}\b", reference)] == []


def test_the_guide_shows_a_built_ins_own_rule():
    _, _, body = inspect.getsource(import_module("stopwhen").SourceMatchTermination.check).partition("\n")
    assert body in (ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
