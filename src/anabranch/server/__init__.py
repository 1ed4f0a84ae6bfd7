"""Serves graphs over HTTP, to LangGraph, AG-UI and AI SDK clients. Needs the extra `server`."""

from anabranch.server._app import App, create_app
from anabranch.server._guards import LOOPBACK_HOSTS
from anabranch.server._limits import ServerLimits
from anabranch.server._log import EventLog
from anabranch.server._memory_log import InMemoryLog
from anabranch.server._response import RunResponse
from anabranch.server.formats._base import Encoder, Ending, frame
from anabranch.server.formats.ag_ui import AgUiEncoder
from anabranch.server.formats.ai_sdk import AiSdkEncoder
from anabranch.server.formats.langgraph import LangGraphEncoder

__all__ = [
    "LOOPBACK_HOSTS",
    "AgUiEncoder",
    "AiSdkEncoder",
    "App",
    "Encoder",
    "Ending",
    "EventLog",
    "InMemoryLog",
    "LangGraphEncoder",
    "RunResponse",
    "ServerLimits",
    "create_app",
    "frame",
]
