"""The parts of one model call that a note or a wrap-up changes."""

from __future__ import annotations

import dataclasses

from agents import ModelSettings
from agents.run import ModelInputData

from ..._run._steering import Steering


@dataclasses.dataclass
class Request:
    #: The SDK reads it when it makes the call, after the user's filter.
    data: ModelInputData | None = None
    has_tools: bool = False

    def steer(self, steering: Steering, settings: ModelSettings) -> ModelSettings:
        if steering and self.data is not None:
            self.data.instructions = "\n\n".join(filter(None, [self.data.instructions, steering.text]))
        if not steering.is_last:
            return settings
        # Providers refuse a tool choice without tools.
        return dataclasses.replace(settings, tool_choice="none" if self.has_tools else None)
