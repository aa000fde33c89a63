"""The time to import the conditions beside AutoGen's, each in new processes."""

import os
import statistics
import subprocess
import sys

MODULES = ("autogen_agentchat.conditions", "stopwhen.conditions")


def seconds_to_import(module):
    program = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", program]))


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    rounds = [[seconds_to_import(module) for module in MODULES] for _ in range(15)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"import: AutoGen {theirs * 1e3:.0f} ms, stopwhen {ours * 1e3:.0f} ms, {ours / theirs:.2f}x (target 1.2x)")
