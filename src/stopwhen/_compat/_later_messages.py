"""Message classes that AutoGen added after 0.4.5: its own where it has them, stand-ins otherwise."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from pydantic import BaseModel, computed_field

from ._detect import HAS_AUTOGEN

if TYPE_CHECKING:
    from . import _classes as _installed
elif HAS_AUTOGEN:
    from autogen_agentchat import messages as _installed
else:
    from . import _standalone_messages as _installed

_Content = TypeVar("_Content", bound=BaseModel)
_Class = TypeVar("_Class", bound=type)


def _unless_installed(stand_in: _Class) -> _Class:
    return getattr(_installed, stand_in.__name__, stand_in)


@dataclass
class _CodeBlock:
    code: str
    language: str


@dataclass
class _CodeResult:
    exit_code: int
    output: str


class _Event(_installed.BaseAgentEvent):
    def to_text(self) -> str:
        return str(getattr(self, "content", ""))


@_unless_installed
class ThoughtEvent(_Event):
    content: str
    type: Literal["ThoughtEvent"] = "ThoughtEvent"


@_unless_installed
class SelectSpeakerEvent(_Event):
    content: list[str]
    type: Literal["SelectSpeakerEvent"] = "SelectSpeakerEvent"


@_unless_installed
class SelectorEvent(_Event):
    content: str
    type: Literal["SelectorEvent"] = "SelectorEvent"


@_unless_installed
class CodeGenerationEvent(_Event):
    retry_attempt: int
    content: str
    code_blocks: list[_CodeBlock]
    type: Literal["CodeGenerationEvent"] = "CodeGenerationEvent"


@_unless_installed
class CodeExecutionEvent(_Event):
    retry_attempt: int
    result: _CodeResult
    type: Literal["CodeExecutionEvent"] = "CodeExecutionEvent"

    def to_text(self) -> str:
        return self.result.output


@_unless_installed
class StructuredMessage(_installed.BaseChatMessage, Generic[_Content]):
    content: _Content
    format_string: str | None = None

    @computed_field
    def type(self) -> str:
        return type(self).__name__

    def to_text(self) -> str:
        if self.format_string is None:
            return self.content.model_dump_json()
        return self.format_string.format(**self.content.model_dump())
