import subprocess
import sys
from pathlib import Path

import pytest

from support import needs, needs_autogen_07

PROGRAM = Path(__file__).parents[1] / "data" / "typed_program.py"


@needs_autogen_07
@needs("mypy", "pyright")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=lambda c: c[0]
)
def test_a_users_program_passes(checker):
    done = subprocess.run([sys.executable, "-m", *checker, PROGRAM], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
