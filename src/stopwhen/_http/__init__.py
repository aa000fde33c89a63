"""See model calls in HTTP. Nothing is patched until a run asks for it.

A seam is a patch in one HTTP library. It gives each request to an `Exchange`, which admits the request, and the
response to a `ResponseReader`. Both work on one `HttpAttempt`, which is what the runs count and cut.
"""

from .._run._live_run import LiveRun
from ._patching import install

LiveRun.patch_http = staticmethod(install)
