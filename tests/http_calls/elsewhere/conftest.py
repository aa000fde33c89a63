"""Each framework here has its own environment. CI names its file there, and pytest never ignores a named file."""

import sys
import warnings
from importlib.util import find_spec

import pytest

FRAMEWORKS = {
    "test_adk.py": "google.adk",
    "test_ag2.py": "autogen",
    "test_clients.py": "smolagents",
    "test_crewai.py": "crewai",
    "test_semantic_kernel.py": "semantic_kernel",
    "test_strands.py": "strands",
}


def is_installed(module):
    return find_spec(module.partition(".")[0]) and find_spec(module)


collect_ignore = [name for name, module in FRAMEWORKS.items() if not is_installed(module)]
remote_hosts = []


def refuse_remote_hosts(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
        remote_hosts.append(arguments[0])
        raise OSError(f"These tests stay on this machine, and {arguments[0]} is not on it")


if len(collect_ignore) < len(FRAMEWORKS):
    sys.addaudithook(refuse_remote_hosts)


@pytest.hookimpl(tryfirst=True)
def pytest_unconfigure():
    if is_installed("crewai"):  # it and litellm leave clients open, which pytest collects after the last test
        warnings.simplefilter("ignore", ResourceWarning)


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine():
    """A new release may bring telemetry or a lookup that has yet to be switched off."""
    yield
    assert remote_hosts == []
