"""See model calls in HTTP. Nothing is patched until a run asks for it."""

from .._run._life_cycle import LifeCycle
from ._patching import install

LifeCycle.watch_wire = staticmethod(install)
