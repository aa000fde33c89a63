"""Put each call of a function in a block of its own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol

from .._run._threads import CONTEXT


class _Block(Protocol):
    _expects_calls: bool

    def __enter__(self) -> object: ...

    def __exit__(self, *error: Any) -> None: ...

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> None: ...


_Function = Callable[..., Any]
_NewBlock = Callable[[], _Block]
_Wrap = Callable[[_Function, _NewBlock], _Function]


def in_fresh_blocks(function: Any, new_block: _NewBlock) -> Any:
    """Wrap a function in one of the same kind, which is what web frameworks go by."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(in_fresh_blocks(function.__func__, new_block))
    if inspect.isclass(function) or not callable(function):
        raise TypeError(
            f"@stop_when(policy) is for a function or a method, got {function!r:.100}. Decorate one of those."
        )
    kinds: dict[Callable[[Any], bool], _Wrap] = {
        inspect.isasyncgenfunction: _async_generator,
        inspect.isgeneratorfunction: _generator,
        inspect.iscoroutinefunction: _coroutine,
    }
    wrap = next((wrap for is_it, wrap in kinds.items() if is_it(function)), _plain)
    return functools.wraps(function)(wrap(function, new_block))


def _plain(function: _Function, new_block: _NewBlock) -> _Function:
    """Wrap a plain function. A coroutine or generator that another decorator hides in it gets a block too."""
    kinds: dict[type, _Wrap] = {
        AsyncGeneratorType: _async_generator,
        GeneratorType: _generator,
        CoroutineType: _coroutine,
    }

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        block = new_block()
        with block:
            result = function(*args, **kwargs)
            wrap = kinds.get(type(result))
            block._expects_calls = wrap is None
        return result if wrap is None else wrap(lambda: result, new_block)()

    return wrapper


def _coroutine(function: _Function, new_block: _NewBlock) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        async with new_block():
            return await function(*args, **kwargs)

    return wrapper


def _generator(function: _Function, new_block: _NewBlock) -> _Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        def steps() -> Generator[Any, Any, Any]:
            with new_block():
                return (yield from function(*args, **kwargs))

        inner, own = steps(), _OwnVariables()
        resume, given = inner.send, None
        while True:
            try:
                with own:
                    item = resume(given)
            except StopIteration as end:
                return end.value
            try:
                resume, given = inner.send, (yield item)
            except BaseException as error:
                resume, given = inner.throw, error

    return wrapper


def _async_generator(function: _Function, new_block: _NewBlock) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, own, block = function(*args, **kwargs), _OwnVariables(), new_block()
        with own:
            await block.__aenter__()
        step = _first_step(inner)
        while True:
            with own:
                try:
                    item = await step
                except StopAsyncIteration:
                    await block.__aexit__(None, None, None)
                    return
                except BaseException as error:
                    await block.__aexit__(type(error), error, error.__traceback__)
                    raise
            try:
                step = inner.asend((yield item))
            except BaseException as error:
                step = inner.athrow(error)

    return wrapper


def _first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start a generator without telling the event loop, which would close it at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


class _OwnVariables:
    """A generator's values of our context variables, which hold during each of its steps and at no other time.

    Python shares a context between a generator and its reader, and a server may take each step in another one.
    """

    def __init__(self) -> None:
        self._own = [variable.get() for variable in CONTEXT]

    def __enter__(self) -> None:
        self._tokens = [variable.set(value) for variable, value in zip(CONTEXT, self._own, strict=True)]

    def __exit__(self, *error: object) -> None:
        self._own = [variable.get() for variable in CONTEXT]
        for variable, token in zip(CONTEXT, self._tokens, strict=True):
            variable.reset(token)
