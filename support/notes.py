"""Read the notes that a nudge or a wrap-up has added to a request."""

import re


def notes_in(text):
    """Give the texts of the notes in a message, in their order."""
    found = re.findall(r'<system-note for="your next reply">\n(.*?)\n</system-note>', str(text), re.DOTALL)
    return [part for note in found for part in note.split("\n\n")]
