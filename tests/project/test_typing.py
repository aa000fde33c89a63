"""What mypy and pyright tell a user, with and without AutoGen. They are slow, so each runs once for either."""

import json
import re
import subprocess
import sys
import sysconfig
import textwrap
import venv
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import needs, needs_autogen_07

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
PUBLIC = ["stopwhen", "stopwhen.base", "stopwhen.conditions", "stopwhen.messages", "stopwhen.testing"]
REQUIRED = ["stopwhen", "anyio", "pydantic", "pydantic_core", "annotated_types", "typing_extensions"]

pytestmark = [needs("mypy", "pyright"), pytest.mark.timeout(600)]


def run(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stdout, done.stdout + done.stderr
    return done.stdout


def mypy(folder, python):
    output = run(folder, "mypy", "--strict", "--output=json", "--python-executable", python, ".")
    found = map(json.loads, output.splitlines())
    return [(error["file"], error["line"], error["message"]) for error in found if error["severity"] == "error"]


def pyright(folder, python):
    found = json.loads(run(folder, "pyright", "--outputjson", "--pythonpath", python, "."))["generalDiagnostics"]
    return [(error["file"], error["range"]["start"]["line"] + 1, error["message"]) for error in found]


def assert_flags_the_marked_lines(checker, python, folder, programs):
    folder.mkdir()
    marked = {}
    for name, text in programs.items():
        (folder / name).write_text(text, encoding="utf-8")
        for number, line in enumerate(text.splitlines(), 1):
            if line.endswith(("# wrong", f"# {checker.__name__}")):
                marked[name, number] = line
    flagged = {(Path(file).name, number): message for file, number, message in checker(folder, python)}
    assert "\n".join(f"{place}: {text}" for place, text in flagged.items() if place not in marked) == ""
    assert {place: line for place, line in marked.items() if place not in flagged} == {}


def data(name):
    return (DATA / name).read_text(encoding="utf-8")


def examples(page):
    """A page's Python blocks, inside a function so that they may await. They need no annotations."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    body = textwrap.indent("\n".join(blocks), "    ")
    return f"# mypy: allow-untyped-defs, allow-untyped-calls\nasync def page():\n{body}"


def every_public_name(but=()):
    """Asks each name, and an instance of each class, for an attribute that only Any would have."""
    lines = []
    for index, module in enumerate(PUBLIC):
        lines.append(f"import {module}")
        for name in sorted({*import_module(module).__all__} - {*but}):
            value = getattr(import_module(module), name)
            if isinstance(value, type) or name == "Message":
                generic = "[typing.Any]" if name in ("Component", "StructuredMessage") else ""
                lines += [f"def use_{index}_{name}(value: {module}.{name}{generic}) -> None:"]
                lines += ["    print(value.misspelt)  # wrong"]
            else:
                lines += [f"print({module}.{name})", f"{module}.{name}(misspelt=1)  # wrong"]
    return "\n".join(["import typing", *lines])


def every_message_as_autogens():
    lines = ["import autogen_agentchat.messages as theirs", "import stopwhen.messages as ours"]
    for name in import_module("stopwhen.messages").__all__:
        if name in import_module("autogen_agentchat.messages").__all__:
            name += "[ours.TextMessage]" * (name == "StructuredMessage")
            lines += [f"def same_{len(lines)}(value: list[ours.{name}]) -> list[theirs.{name}]: return value"]
    return "\n".join(lines)


def python_without_autogen(folder):
    """An environment of links to stopwhen and what it requires."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name in REQUIRED:
        source = Path(find_spec(name).origin)
        source = source.parent if source.name == "__init__.py" else source
        (site / source.name).symlink_to(source)
    return folder / "bin" / "python"


@needs_autogen_07
@needs("autogen_ext", "openai")
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_beside_autogen(checker, tmp_path):
    programs = {
        "core.py": data("typed_core.py"),
        "program.py": data("typed_program.py"),
        "names.py": every_public_name(),
        "same.py": every_message_as_autogens(),
        "readme.py": examples("README.md").replace("examples.scripted_server", "scripted"),
        "scripted.py": "import typing\n\nScriptedServer: typing.Any = None",
        "guide.py": examples("docs/guide.md"),
    }
    assert_flags_the_marked_lines(checker, sys.executable, tmp_path / "user", programs)


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_without_autogen(checker, tmp_path):
    programs = {
        "core.py": data("typed_core.py"),
        "plain_reset.py": data("typed_core.py").replace("async def reset", "def reset"),
        "names.py": every_public_name(but=["SelectorEvent"]),
        "absent.py": "import autogen_agentchat  # wrong",
        "guide.py": examples("docs/guide.md"),
    }
    assert_flags_the_marked_lines(checker, python_without_autogen(tmp_path / "venv"), tmp_path / "user", programs)
