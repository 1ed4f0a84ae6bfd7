"""Serves graphs over HTTP, to LangGraph, AG-UI and AI SDK clients. Needs the extra `server`.

Each part uses only those below it:

    _app                  puts them together
    _page                 the web page, and the routes that only it uses
    _routes               reads each format's requests
    _service              finds a caller's threads and runs, says what they may do, and shows them
    _streaming            the responses, which carry a run's frames to clients
    _runner               owns runs, and logs their events. It knows no HTTP.
    _formats              turns events into frames, or into the log's entries and back
    _privacy, _log, _http

`redis` is another `_log`, for several workers.
"""

from anabranch.server._app import App, create_app
from anabranch.server._formats.ag_ui import AgUiEncoder
from anabranch.server._formats.ai_sdk import AiSdkEncoder
from anabranch.server._formats.encoder import Encoder, Ending, frame
from anabranch.server._formats.langgraph import LangGraphEncoder
from anabranch.server._http.guards import LOOPBACK_HOSTS
from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import (
    EventLog,
    Frames,
    FramesGone,
    LogWriter,
    RunInfo,
    RunStatus,
)
from anabranch.server._log.memory import InMemoryLog
from anabranch.server._logging import add_run_fields
from anabranch.server._service.retention import Retention
from anabranch.server._streaming.response import RunResponse

__all__ = [
    "LOOPBACK_HOSTS",
    "AgUiEncoder",
    "AiSdkEncoder",
    "App",
    "Encoder",
    "Ending",
    "EventLog",
    "Frames",
    "FramesGone",
    "InMemoryLog",
    "LangGraphEncoder",
    "LogWriter",
    "Retention",
    "RunInfo",
    "RunResponse",
    "RunStatus",
    "ServerLimits",
    "add_run_fields",
    "create_app",
    "frame",
]
