"""Reads a request's JSON or query, with a 422 that names any field that is wrong."""

from collections.abc import Iterator, Mapping
from typing import Any

from starlette.exceptions import HTTPException

_KINDS = {
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "an object",
}


class Fields:
    """Null counts as absent: clients send it for whatever they were not given."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = values
        self._path = path

    def invalid(self, key: str, problem: str) -> HTTPException:
        return HTTPException(422, f"`{self._path}{key}` {problem}.")

    def need(self, key: str, *kinds: type) -> Any:
        if type(self.values.get(key)) not in kinds:
            raise self.invalid(key, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return self.values[key]

    def get(self, key: str, *kinds: type, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.need(key, *kinds)

    def id(self, key: str) -> str:
        value: str = self.need(key, str)
        if not value:
            raise self.invalid(key, "must not be empty")
        return value

    def choice(self, key: str, *choices: str) -> str:
        if self.values.get(key) not in choices:
            raise self.invalid(key, f"must be one of: {', '.join(choices)}")
        return self.id(key)

    def option(self, key: str, *choices: str) -> str:
        """A choice that may be left out. The first is the default."""
        return choices[0] if self.values.get(key) is None else self.choice(key, *choices)

    def refuse(self, *keys: str) -> None:
        """For the fields that would give a wrong result if they were ignored."""
        for key in keys:
            if self.values.get(key):
                raise self.invalid(key, "is not supported by this server")

    def object(self, key: str) -> Fields:
        return Fields(self.get(key, dict, default={}), f"{self._path}{key}.")

    def objects(self, key: str) -> Iterator[Fields]:
        for index, item in enumerate(self.get(key, list, default=())):
            if not isinstance(item, dict):
                raise self.invalid(f"{key}[{index}]", "must be an object")
            yield Fields(item, f"{self._path}{key}[{index}].")
