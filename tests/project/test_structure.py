"""Rules of the design that the import linter cannot state."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stopwhen

SOURCE = Path(stopwhen.__file__).parent
FILES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}
DRIVERS = sorted(path.parent for path in SOURCE.glob("integrations/*/_internals.py"))


def imported_by(path):
    """Also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(FILES[path]):
        if isinstance(node, ast.ImportFrom) and node.level:
            place = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                candidates = (place / f"{name.name}.py", place / name.name / "__init__.py", place.with_suffix(".py"))
                yield next((file for file in candidates if file in FILES), place / "__init__.py")


def test_no_import_circle_has_more_than_three_files():
    reach = {path: FILES.keys() & imported_by(path) for path in FILES}
    for via in FILES:
        for path in FILES:
            if via in reach[path]:
                reach[path] |= reach[via]
    circles = {frozenset(other for other in reach[path] if path in reach[other]) for path in FILES}
    assert [sorted(file.name for file in circle) for circle in circles if len(circle) > 3] == []


def test_frames_are_read_only_to_tell_the_start_of_a_plain_teams_run():
    reading = re.compile(
        r"getcoroutinelocals|f_locals|tb_frame|walk_tb|_getframe|currentframe|cr_frame|ag_frame|inspect\.stack"
    )
    assert [path.name for path in FILES if reading.search(path.read_text(encoding="utf-8"))] == ["_plain_teams.py"]


def private_names(path):
    """Those that it uses of anything but its own classes: attributes, keywords, strings and imports."""
    found, no_names = set(), set()
    for node in ast.walk(FILES[path]):
        if isinstance(node, ast.JoinedStr):
            no_names.update(node.values)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("TypeVar", "endswith")):
            no_names.update(node.args)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            found.add(node.attr)
        elif isinstance(node, ast.keyword) and node.arg:
            found.add(node.arg)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in no_names:
            found.add(node.value)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            hidden = re.search(r"\._|internal", node.module)
            found.update(f"_{name.name}" if hidden else name.name for name in node.names)
    return {name for name in found if re.fullmatch(r"_\w*[^\W_]", name) and not name.startswith("_stopwhen")}


def own_names(folder):
    nodes = [node for path in folder.glob("*.py") for node in ast.walk(FILES[path])]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return defined | {node.attr for node in stored if ast.unparse(node.value) == "self"}


@pytest.mark.parametrize("folder", DRIVERS, ids=lambda folder: folder.name)
def test_a_driver_uses_nothing_private_of_its_framework_or_its_run_outside_one_module(folder):
    own = own_names(folder)
    used = {path.name: private_names(path) - own for path in folder.glob("*.py") if path.name != "_internals.py"}
    assert {name: sorted(names) for name, names in used.items() if names} == {}


def test_every_framework_has_that_module():
    assert len(DRIVERS) == 5


def test_importing_the_package_gives_its_core_modules():
    program = "import stopwhen as sw; sw.base, sw.conditions, sw.messages, sw.supervision"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_core_loads_nothing_from_the_layers_above_it():
    program = "import sys, stopwhen.conditions; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    above = re.compile(r"stopwhen\.(_run|_wire|_http|_replay|integrations|supervision|testing|_parsing)\b")
    assert "stopwhen.conditions" in loaded and [name for name in loaded if above.match(name)] == []
