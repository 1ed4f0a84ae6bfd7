"""Reads a `langgraph.json`, and sets up the environment and the import path that it asks for."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

lazy from dotenv import load_dotenv

from anabranch.cli._errors import UsageError, complain

FILE = "langgraph.json"

_KNOWN: dict[str, Any] = {
    **dict.fromkeys(["graphs", "dependencies", "env"]),
    "auth": dict.fromkeys(["path", "openapi", "disable_studio_auth"]),
    "store": dict.fromkeys(["index", "ttl"]),
    "http": {"cors": dict.fromkeys(["allow_origins"])},
    "checkpointer": {},
    # These only say how to build an image.
    **dict.fromkeys(["$schema", "python_version", "node_version", "api_version", "base_image"]),
    **dict.fromkeys(["image_distro", "dockerfile_lines", "pip_config_file", "pip_installer"]),
    **dict.fromkeys(["keep_pkg_tools", "source"]),
}
_VITAL = ("auth.", "encryption", "http.app", "http.disable_", "store.", "checkpointer.path")
"""Skipping one would leave the server more open than the project means, or store elsewhere."""
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}


class Project:
    """Reading one runs none of its code. Its `graphs` and `auth` are targets."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._folder = Path(file).parent
        try:
            self._values = json.loads(Path(file).read_bytes())  # as bytes, it may have a BOM
        except OSError as error:
            raise UsageError(f"{file} cannot be read: {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{file} is not JSON: {error}.") from error
        if not isinstance(self._values, dict) or not self._get(dict, "graphs"):
            raise UsageError(
                f'{file} names no graphs, as in {{"graphs": {{"a": "./a.py:graph"}}}}.'
            )
        self.graphs = {name: self._graph(name) for name in self._values["graphs"]}
        self.auth = None if self._get(dict, "auth") is None else self._target("auth", "path")
        self.origins: list[str] = self._texts("http", "cors", "allow_origins")

    def enter(self) -> None:
        """Set its environment variables, and let its local dependencies be imported."""
        self._set_environment()
        for dependency in reversed(self._texts("dependencies")):
            folder = (self._folder / dependency).resolve()
            if dependency.startswith(".") and not folder.exists():
                raise UsageError(f"{self.file}: there is no dependency {dependency}.")
            if dependency.startswith((".", "/")):  # any other is a package, for pip to install
                sys.path[:0] = [str(path) for path in (folder, folder / "src") if path.is_dir()]

    def report_unhonoured(self, *, serving: bool) -> None:
        for key in _unknown(self._values, _KNOWN):
            if serving and key.startswith(_VITAL):
                raise UsageError(f"{self.file}: `{key}` is not supported, and is unsafe to skip.")
            complain(f"{self.file}: `{key}` is not supported, and has no effect.")

    def store_settings(self) -> dict[str, Any]:
        """An index's `embed` is a model's name, or a target that ends up under `function`."""
        settings = {"ttl": self._get(dict, "store", "ttl")}
        if (index := self._get(dict, "store", "index")) is not None:
            self._need(int, "store", "index", "dims")
            embed = self._need(str, "store", "index", "embed")
            is_code = embed.rpartition(":")[0].endswith(".py")
            settings["index"] = index
            settings["function"] = self._target("store", "index", "embed") if is_code else None
        return settings

    def _set_environment(self) -> None:
        if isinstance(env := self._values.get("env"), dict):
            try:
                os.environ.update({name: self._need(str, "env", name) for name in env})
            except (ValueError, OSError) as error:
                raise UsageError(f"{self.file}: `env` cannot be set: {error}.") from error
        elif env is not None and not (path := self._folder / self._need(str, "env")).is_file():
            complain(f"{self.file}: there is no file {path}, so `env` sets nothing.")
        elif env is not None:
            try:
                load_dotenv(path, override=True, encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise UsageError(f"{path} cannot be read as UTF-8 text.") from error

    def _graph(self, name: str) -> str:
        is_object = isinstance(self._values["graphs"][name], dict)
        return self._target("graphs", name, *["path"] * is_object)

    def _target(self, *keys: str) -> str:
        target: str = self._need(str, *keys)
        place, _, name = target.rpartition(":")
        return f"{self._folder / place}:{name}" if place.endswith(".py") else target

    def _texts(self, *keys: str) -> list[str]:
        items: list[str] = self._get(list, *keys) or []
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{self.file}: `{'.'.join(keys)}` must be a list of strings.")
        return items

    def _get(self, kind: type, *keys: str) -> Any:
        parent = self._get(dict, *keys[:-1]) if keys[1:] else self._values
        return None if (parent or {}).get(keys[-1]) is None else self._need(kind, *keys)

    def _need(self, kind: type, *keys: str) -> Any:
        parent = self._get(dict, *keys[:-1]) if keys[1:] else self._values
        if type(value := (parent or {}).get(keys[-1])) is not kind:
            raise UsageError(f"{self.file}: `{'.'.join(keys)}` must be {_KINDS[kind]}.")
        return value


def _unknown(given: Mapping[str, Any], known: Mapping[str, Any], path: str = "") -> Iterator[str]:
    for key, value in given.items():
        if key not in known:
            if value:
                yield path + key
        elif known[key] is not None and isinstance(value, dict):
            yield from _unknown(value, known[key], f"{path}{key}.")
