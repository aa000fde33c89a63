"""Find out whether AutoGen is installed, and which version."""

from importlib import import_module
from importlib.util import find_spec

HAS_AUTOGEN = find_spec("autogen_agentchat") is not None
AUTOGEN_VERSION: str | None = import_module("autogen_agentchat").__version__ if HAS_AUTOGEN else None

#: Supervision relies on the private attributes of this release line.
CAN_SUPERVISE = (AUTOGEN_VERSION or "").startswith("0.7.")
