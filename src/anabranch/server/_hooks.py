"""Calls the functions that an app is given, which may be sync or async."""

from collections.abc import Callable
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from anyio import to_thread


async def call_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
    """A sync one runs in a thread, as it may block."""
    if iscoroutinefunction(hook):
        result = hook(*arguments)
    else:
        result = await to_thread.run_sync(hook, *arguments)
    return await result if isawaitable(result) else result
