"""Build a policy from the text that its `repr` writes. The text is only parsed: nothing in it is run."""

from __future__ import annotations

import ast
import datetime
import functools
import inspect
import io
import itertools
import math
import operator
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from importlib import import_module
from keyword import iskeyword
from typing import Any, NoReturn

from . import conditions
from ._compat import AnyCondition
from ._validate import did_you_mean, shown
from .base import AndTerminationCondition, OrTerminationCondition, TerminationCondition

_LONGEST, _DEEPEST = 10_000, 64
_EXAMPLE = "For example: KeywordTermination('APPROVE') | MaxMessageTermination(20)"
_LEADING_ZERO = "a number may not begin with 0. Write thousands without a comma, as in 50_000."
_METHODS = ("then", "times", "only_from", "confirmed_by", "wrap_up", "nudge", "notify")
_IN_REDIS = ("RedisBudget", "RedisExternalTermination")
#: What the repr of an argument may call.
_CLASSES: dict[str, Callable[..., Any]] = {
    **{name: getattr(conditions, name) for name in conditions.__all__ if name.endswith(("Termination", "Budget"))},
    "OrTerminationCondition": OrTerminationCondition,
    "AndTerminationCondition": AndTerminationCondition,
    "timedelta": datetime.timedelta,
    "timezone": datetime.timezone,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "Decimal": Decimal,
}
_CONSTANTS = {"inf": math.inf, **{f"re.{name}": flag for name, flag in re.RegexFlag.__members__.items()}}


class _NotTextError(TypeError, ValueError):
    """The policy is no text. This is also a ValueError, because pydantic lets a validator's TypeError escape."""


def parse_policy(text: str | AnyCondition, *, allow: Iterable[Any] | Mapping[str, Any] = ()) -> TerminationCondition:
    """Build a policy from text, such as "KeywordTermination('APPROVE') | MaxMessageTermination(20)".

    The text may hold the built-in conditions, their methods, `|`, `&` and literal values. Nothing in it is run. A
    condition that is given in place of a text passes through.

    `allow` lists your own condition classes, and the functions that `notify` and `confirmed_by` may be given. As a
    mapping it gives names to any objects, such as a shared budget.

    Raises ValueError, with the place of the mistake, if the text is no policy.
    """
    if isinstance(text, AnyCondition):
        return _ours(text)
    if not isinstance(text, str):
        raise _NotTextError(f"text must be a string or a condition, got {shown(text)}. {_EXAMPLE}")
    if len(text) > _LONGEST:
        raise ValueError(
            f"The policy's text has {len(text)} characters, and may have {_LONGEST}. Use a config instead."
        )
    if not text.strip("\ufeff \t\r\n"):
        raise ValueError(f"The policy's text is empty. {_EXAMPLE}")
    return _Parser(text, _named(allow)).policy()


def _ours(policy: AnyCondition) -> TerminationCondition:
    return policy if isinstance(policy, TerminationCondition) else OrTerminationCondition(policy)


def _named(allow: Any) -> dict[str, Any]:
    if isinstance(allow, Mapping):
        return dict(allow)
    listed = None if isinstance(allow, str | type) or not isinstance(allow, Iterable) else list(allow)
    if listed is None or not all(hasattr(item, "__name__") for item in listed):
        raise TypeError(
            f"allow must be a list of classes and functions, or a mapping, got {shown(allow)}. "
            "Write allow=[MyCondition], or allow={'daily': budget}."
        )
    return {item.__name__: item for item in listed}


class _Parser:
    """Walks the syntax tree of a policy's text, and builds only what is allowed."""

    def __init__(self, text: str, allowed: dict[str, Any]) -> None:
        self._lines, self._allowed = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff").rstrip()), allowed
        own = {
            name: kind for name, kind in allowed.items() if isinstance(kind, type) and issubclass(kind, AnyCondition)
        }
        self._classes = _CLASSES | own
        # In brackets, so that it may be indented and go on over lines.
        self._source = "\n".join(["[", *self._lines, "]"])

    def policy(self) -> TerminationCondition:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # as of "\d" in a pattern
                tree = ast.parse(self._source, mode="eval").body
        except (RecursionError, MemoryError):
            self._fail_at(1, 1, "it nests too deeply")
        except (SyntaxError, ValueError) as error:
            self._fail_in_syntax(error)
        if not isinstance(tree, ast.List) or len(tree.elts) != 1:
            self._fail_at(1, 1, f"it must be one condition, or several joined with `|` or `&`. {_EXAMPLE}")
        return _ours(self._condition(tree.elts[0], 0))

    def _fail_in_syntax(self, error: Exception) -> NoReturn:
        line, column = (getattr(error, "lineno", None) or 2) - 1, getattr(error, "offset", None) or 1
        problem = getattr(error, "msg", None) or "it is not text"
        if "leading zeros" in problem:
            problem = _LEADING_ZERO
        elif problem.startswith("invalid syntax") and (place := self._missing_operator()):
            (line, column), problem = place, "something is missing here. Join conditions with `|` or `&`."
        elif not 1 <= line <= len(self._lines):
            line, column, problem = len(self._lines), len(self._lines[-1]) + 1, "it ends before it is complete"
        self._fail_at(line, column, "a bracket has no partner" if "does not match" in problem else problem)

    def _missing_operator(self) -> tuple[int, int] | None:
        """Find the line and column where `|` or `&` is missing after a call. Python would ask for a comma there."""
        tokens = tokenize.generate_tokens(io.StringIO(self._source).readline)
        in_call = [False]
        with suppress(tokenize.TokenError, SyntaxError, IndexError):
            for before, token in itertools.pairwise(t for t in tokens if t.type not in (tokenize.NL, tokenize.COMMENT)):
                if token.string == "(":
                    in_call.append(in_call[-1] or before.type == tokenize.NAME)
                elif token.string == ")":
                    in_call.pop()
                elif before.string == ")" and token.type == tokenize.NAME and not in_call[-1]:
                    return None if iskeyword(token.string) else (token.start[0] - 1, token.start[1] + 1)
        return None

    def _fail_at(self, line: int, column: int, problem: str) -> NoReturn:
        place = f"line {line}, column {column}" if len(self._lines) > 1 else f"column {column}"
        raise ValueError(f"Bad policy at {place}: {problem}") from None

    def _fail(self, node: ast.expr | ast.keyword, problem: str, *, at_end: str = "") -> NoReturn:
        line, offset = node.lineno, node.col_offset
        if at_end and node.end_lineno and node.end_col_offset:
            line, offset = node.end_lineno, node.end_col_offset - len(at_end.encode())
        before = self._lines[line - 2].encode()[:offset] if 2 <= line <= len(self._lines) + 1 else b""
        self._fail_at(line - 1, len(before.decode(errors="replace")) + 1, problem)

    def _condition(self, node: ast.expr, depth: int) -> AnyCondition:
        value = self._value(node, depth)
        if not isinstance(value, AnyCondition):
            self._fail(node, f"a condition must stand here, got {shown(value)}. {_EXAMPLE}")
        return value

    def _value(self, node: ast.expr, depth: int) -> Any:
        if depth > _DEEPEST:
            self._fail(node, f"it nests more than {_DEEPEST} deep")
        inner = functools.partial(self._value, depth=depth + 1)
        match node:
            case ast.Constant(value=value) if value is not ...:
                return self._literal(node)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float()) as number):
                return -self._literal(number)
            case ast.List(items) | ast.Set(items):
                return list(map(inner, items))
            case ast.Tuple(items):
                return tuple(map(inner, items))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                return {inner(key): inner(value) for key, value in zip(filter(None, keys), values, strict=True)}
            case ast.BinOp(op=ast.BitOr() | ast.BitAnd()):
                return self._joined(node, depth + 1)
            case ast.Call():
                return self._called(node, depth + 1)
            case ast.Name() | ast.Attribute() if name := _dotted(node):
                return self._look_up(node, name)
            case ast.BoolOp():
                self._fail(node, "join conditions with `|` and `&`, not with `or` and `and`")
        self._fail(node, "only conditions, `|`, `&` and literal values are allowed")

    def _literal(self, node: ast.Constant) -> Any:
        """Give a literal's value, but refuse a leading zero or a backspace, which Python reads otherwise than meant.

        `repr` writes neither of them: it spells a backspace in hexadecimal.
        """
        lines = [line.encode() for line in self._lines[node.lineno - 2 : (node.end_lineno or node.lineno) - 1]]
        lines[-1] = lines[-1][: node.end_col_offset]
        written = b"\n".join(lines)[node.col_offset :].decode()
        if re.match(r"0[\d_]", written):
            self._fail(node, _LEADING_ZERO)
        if isinstance(node.value, str) and "\b" in node.value and re.search(r"\x08|\\b", written.replace("\\\\", "")):
            self._fail(node, r""""\b" is a backspace here. For a word boundary, write a raw string: r"\bDONE\b".""")
        return node.value

    def _look_up(self, node: ast.expr, name: str) -> Any:
        if name in self._classes:
            self._fail(node, f"{name} is a class. Write {name}(...).")
        values = _CONSTANTS | self._allowed
        if name not in values:
            fix = did_you_mean(name, [*values, *self._classes]) or " Put text in quotes, or pass the object in `allow`."
            self._fail(node, f"unknown name {shown(name)}.{fix}")
        return values[name]

    def _joined(self, node: ast.BinOp, depth: int) -> Any:
        """Build a chain of `|` or of `&`, or a union of `re` flags. A chain is flat, so it may have any length."""
        operands, rest = [node.right], node.left
        while isinstance(rest, ast.BinOp) and type(rest.op) is type(node.op):
            operands.append(rest.right)
            rest = rest.left
        operands = [rest, *reversed(operands)]
        is_or = isinstance(node.op, ast.BitOr)
        if is_or and all((_dotted(operand) or "").startswith("re.") for operand in operands):
            return functools.reduce(operator.or_, (self._value(operand, depth) for operand in operands))
        kind = OrTerminationCondition if is_or else AndTerminationCondition
        return self._built(node, kind, [self._condition(operand, depth) for operand in operands], {})

    def _called(self, node: ast.Call, depth: int) -> Any:
        """Build what a call stands for: a condition, the result of a condition's method, or an argument's value."""
        function, name, given = node.func, _dotted(node.func), list(node.args)
        arguments: list[Any] = []
        if name == "float" and [getattr(one, "value", None) for one in given] == ["inf"]:
            return math.inf
        if isinstance(function, ast.Attribute) and (name is None or name.partition(".")[0] in self._allowed):
            if function.attr not in _METHODS:
                hint = did_you_mean(function.attr, _METHODS) or f" Use one of {list(_METHODS)}."
                self._fail(function, f"unknown method {shown(function.attr)}.{hint}", at_end=function.attr)
            build, arguments = getattr(TerminationCondition, function.attr), [self._condition(function.value, depth)]
        elif name in self._classes:
            build = self._classes[name]
        elif name in _IN_REDIS and given and getattr(given[0], "value", None) is ...:
            build = getattr(import_module("stopwhen.integrations.redis"), name)
            arguments, given = [self._built(node, _redis_client, [], {})], given[1:]
        else:
            hint = did_you_mean(name, self._classes, cutoff=0.5) if name else ""
            self._fail(node, f"unknown condition {shown(name)}.{hint} A class of your own must be in `allow`.")
        keywords = {}
        for keyword in node.keywords:
            if keyword.arg is None or keyword.arg in keywords:
                self._fail(keyword, "name each argument, and only once")
            keywords[keyword.arg] = self._value(keyword.value, depth)
        return self._built(node, build, [*arguments, *(self._value(one, depth) for one in given)], keywords)

    def _built(self, node: ast.expr, build: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            return build(*arguments, **keywords)
        except (TypeError, ValueError, ArithmeticError) as error:
            unknown = re.search(r"unexpected keyword argument '(\w+)'$", str(error))
            hint = did_you_mean(unknown[1], inspect.signature(build).parameters) if unknown else ""
            self._fail(node, f"{error!s:.500}{hint and '.'}{hint}")


def _redis_client() -> object:
    from .integrations.redis._link import client_for_loading

    return client_for_loading()


def _dotted(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            return f"{module}.{name}"
    return None
