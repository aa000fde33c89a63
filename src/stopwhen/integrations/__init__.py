"""One module for each outside framework or service. None is imported until you ask for it."""

from .. import _wire as _wire  # gives runs their view of HTTP
