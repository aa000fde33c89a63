from importlib.util import find_spec

HAS_AUTOGEN = find_spec("autogen_agentchat") is not None
