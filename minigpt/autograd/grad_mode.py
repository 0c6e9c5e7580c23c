"""The switch that turns the recording of ops on and off, for each thread."""

from collections.abc import Callable, Generator
from contextvars import ContextVar, Token, copy_context
from functools import wraps
from inspect import isgeneratorfunction
from typing import Any, cast

grad_enabled = ContextVar("grad_enabled", default=True)


class GradMode:
    """Sets `grad_enabled` in a `with` block, or in each call of the function that it decorates."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._tokens: list[Token[bool]] = []

    def __enter__(self) -> None:
        self._tokens.append(grad_enabled.set(self.is_enabled))

    def __exit__(self, *exception: object) -> None:
        grad_enabled.reset(self._tokens.pop())

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with grad_enabled.set(self.is_enabled):
                return function(*args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode applies to the generator's code, and not to that of its consumer."""
            resume, sent = self(function(*args, **kwargs).send), None
            try:
                while True:
                    sent = yield resume(sent)
            except StopIteration as stop:
                return stop.value

        return cast(Function, wraps(function)(iterate if isgeneratorfunction(function) else call))


def no_grad() -> GradMode:
    """Record no ops in this thread, which saves the time and memory that gradients need."""
    return GradMode(False)


def enable_grad() -> GradMode:
    return GradMode(True)


def call_without_grad[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call `function` under `no_grad`, in a copy of the context.

    Ctrl-C can arrive between setting a context variable and entering its `with` block. In a copy,
    it cannot leave this mode, or any that `function` sets, switched for the caller.
    """
    context = copy_context()
    context.run(grad_enabled.set, False)
    return context.run(function, *args)


def is_grad_enabled() -> bool:
    return grad_enabled.get()
