"""One module for each outside framework or service. None is imported until you ask for it."""

from .. import _http as _http  # gives runs their view of HTTP
