import pytest

import stopwhen
from support import AUTOGEN_07


@pytest.mark.skipif(AUTOGEN_07, reason="this environment can supervise")
def test_the_error_says_what_to_install():
    with pytest.raises(RuntimeError, match=r"needs AutoGen AgentChat 0\.7.*pip install"):
        stopwhen.supervise(object())
