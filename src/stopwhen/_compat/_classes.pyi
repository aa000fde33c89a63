# A type checker cannot ask whether AutoGen is installed, and makes Any of a name that it cannot import. But `import *`
# from a missing package binds nothing, which leaves the stand-ins. Of two bindings mypy keeps the first and pyright
# the last, so AutoGen's come both before and after.

# mypy: ignore-errors
# pyright: reportMissingImports=false, reportAssignmentType=false, reportWildcardImportFromLibrary=false
# ruff: noqa: F403, I001

from autogen_agentchat.messages import SelectorEvent as SelectorEvent  # not in its `__all__`
from autogen_agentchat.base import *
from autogen_agentchat.messages import *
from autogen_core import *
from autogen_core.models import *

from ._later_messages import *
from ._standalone_base import *
from ._standalone_messages import *

from autogen_agentchat.base import *
from autogen_agentchat.messages import *
from autogen_core import *
from autogen_core.models import *
