"""Put each call of a function in a block of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Protocol

from .._run._threads import CONTEXT


class _Block(Protocol):
    def __enter__(self) -> object: ...

    def __exit__(self, *error: Any) -> None: ...

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, kind: Any, error: Any, traceback: Any) -> None: ...


def in_fresh_blocks(function: Callable[..., Any], new_block: Callable[[], _Block]) -> Callable[..., Any]:
    """Wrap a function in one of the same kind, which is what web frameworks go by."""
    if inspect.isclass(function) or not callable(function):
        raise TypeError(
            f"@stop_when(policy) is for a function or a method, got {function!r:.100}. Decorate one of those."
        )

    def plain(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        async with new_block():
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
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

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, own, block = function(*args, **kwargs), _OwnVariables(), new_block()
        with own:
            await block.__aenter__()
        resume, given = inner.asend, None
        while True:
            with own:
                try:
                    item = await resume(given)
                except StopAsyncIteration:
                    await block.__aexit__(None, None, None)
                    return
                except BaseException as error:
                    await block.__aexit__(type(error), error, error.__traceback__)
                    raise
            try:
                resume, given = inner.asend, (yield item)
            except BaseException as error:
                resume, given = inner.athrow, error

    kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.isasyncgenfunction: async_generator,
        inspect.isgeneratorfunction: generator,
        inspect.iscoroutinefunction: coroutine,
    }
    return functools.wraps(function)(next((wrapper for is_it, wrapper in kinds.items() if is_it(function)), plain))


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
