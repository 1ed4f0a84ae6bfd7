"""A graph that a server runs, with the interface of any other. Needs `anabranch[client]`."""

from anabranch.client._description import GraphDescription
from anabranch.client._errors import (
    BadReply,
    Refused,
    RemoteError,
    RunFailed,
    Unauthorized,
    Unreachable,
)
from anabranch.client._graph import RemoteGraph, connect
from anabranch.client._run import RemoteRun

__all__ = [
    "BadReply",
    "GraphDescription",
    "Refused",
    "RemoteError",
    "RemoteGraph",
    "RemoteRun",
    "RunFailed",
    "Unauthorized",
    "Unreachable",
    "connect",
]
