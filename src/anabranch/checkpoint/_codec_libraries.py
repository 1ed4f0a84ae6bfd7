"""Types of other libraries that turn up in state, and those that a program registers.

A library is imported only to load a value of its own, which the program must once have had.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable
from io import BytesIO
from typing import Any, NamedTuple

lazy import numpy
lazy import pydantic.networks
lazy import pydantic_core

from anabranch.checkpoint._codec_builtins import Form


class Registered(NamedTuple):
    name: str
    to_stored: Callable[[Any], Any]
    from_stored: Callable[[Any], Any]


by_class: dict[type, Registered] = {}
by_name: dict[str, Registered] = {}


def register_type[T](
    cls: type[T],
    to_stored: Callable[[T], Any],
    from_stored: Callable[[Any], T],
    *,
    name: str | None = None,
) -> None:
    """Let checkpoints hold instances of a class, in every graph of this process.

    Register it before any thread that holds one is read.

    Args:
        cls: The class.
        to_stored: Turns an instance into any value that can be stored.
        from_stored: Turns that value back into an instance.
        name: The name that it is stored under, by default `module:QualifiedName`. Give the old name
            after you move or rename the class.

    Raises:
        ValueError: `cls` is `str`, `int`, `float`, `bool`, `list` or `dict`.
    """
    if not (isinstance(cls, type) and callable(to_stored) and callable(from_stored)):
        raise TypeError("register_type() takes a class, and two functions: there, and back.")
    if cls.__module__ == "builtins" and cls in (str, int, float, bool, list, dict):
        raise ValueError(f"A {cls.__name__} is always stored as itself.")
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    registered = Registered(name or f"{module}:{cls.__qualname__}", to_stored, from_stored)
    by_class[cls] = by_name[registered.name] = registered


def _write_array(value: Any) -> str:
    file = BytesIO()
    numpy.save(file, value, allow_pickle=False)
    return b64encode(file.getvalue()).decode()


def _read_array(text: str) -> Any:
    return numpy.lib.format.read_array(BytesIO(b64decode(text, validate=True)), allow_pickle=False)


def _is_url_class(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "unicode_string")


def _read_url(name: str, text: str) -> Any:
    cls = vars(pydantic_core if name in ("Url", "MultiHostUrl") else pydantic.networks).get(name)
    if cls is None or not _is_url_class(cls):
        raise ValueError(f"pydantic has no URL class {name!r:.80}")
    return cls(text)


_ARRAY = Form("ndarray", str, _write_array, _read_array)
_SCALAR = Form("npscalar", str, _write_array, lambda text: _read_array(text)[()])
_URL = Form("url", list, lambda url: [type(url).__name__, str(url)], lambda v: _read_url(*v))

LIBRARY_FORMS = (_ARRAY, _SCALAR, _URL)


def library_form_of(kind: type) -> Form | None:
    if kind.__module__ == "numpy":
        return (
            _ARRAY
            if kind is numpy.ndarray
            else _SCALAR
            if issubclass(kind, numpy.generic)
            else None
        )
    is_pydantics = kind.__module__.partition(".")[0] in ("pydantic", "pydantic_core")
    return _URL if is_pydantics and _is_url_class(kind) else None
