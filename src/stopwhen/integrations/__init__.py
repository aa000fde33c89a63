"""One module for each outside framework or service. None is imported until you ask for it."""
