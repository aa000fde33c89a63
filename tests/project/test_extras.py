from importlib import import_module
from importlib.util import find_spec

import pytest

NEEDS = {
    "agent_framework": "agent_framework",
    "langchain": "langchain",
    "openai_agents": "agents",
    "pydantic_ai": "pydantic_ai",
}


@pytest.mark.parametrize("name", NEEDS)
def test_an_integration_imports_or_says_what_to_install(name):
    if find_spec(NEEDS[name]):
        assert import_module(f"stopwhen.integrations.{name}").__all__
    else:
        with pytest.raises(ImportError, match=f"`{name.replace('_', '-')}` extra.*pip install"):
            import_module(f"stopwhen.integrations.{name}")
