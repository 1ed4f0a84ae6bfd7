"""The ways to reach a thread. Each client turns a `Request` into its own format."""

import json
import threading
from contextlib import aclosing
from typing import NamedTuple

import anyio

from anabranch import Command, RemoveMessage, RunAborted, ThreadBusy
from anabranch.recording import to_json
from anabranch.server import create_app


class Request(NamedTuple):
    """With no message and no answers, it carries on."""

    message: dict | None = None
    goes_back: bool = False
    """The message replaces the one with its id, and all that follows that."""
    answers: dict | None = None
    edited_reply: dict | None = None
    checkpoint: str | None = None
    takes_over: bool = False


class View(NamedTuple):
    """The thread, as a client that loads it sees it."""

    messages: list
    questions: dict
    """The id of each pending interrupt, by the id of its call."""
    unfinished: bool
    checkpoint: str | None
    parent: str | None

    @property
    def asked(self):
        return [message for message in self.messages if message["type"] == "human"]

    @property
    def results(self):
        return {m["tool_call_id"]: text_of(m) for m in self.messages if m["type"] == "tool"}


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


def _view(state, checkpoint, parent):
    waiting = [item for task in state["tasks"] if not task["result"] for item in task["interrupts"]]
    questions = {item["value"]: item["id"] for item in waiting}
    messages = state["values"].get("messages", [])
    return View(messages, questions, bool(state["next"]), checkpoint, parent)


class Busy(Exception):
    """Another run has the thread."""


class Client:
    """`run` passes each event to `saw`, and gives the run's error, if it has one."""

    trusted = True
    can_take_over = False

    def catch_up(self, view):
        """Reload the page, if it shows other messages than the thread has."""

    def restart(self):
        """Start a new process after a kill."""

    async def quiet(self):
        """Wait until a run whose client has left is over."""

    async def before(self, message):
        """The last checkpoint without this message, or else the thread's first."""
        view = await self.view()
        while view.parent and any(m["id"] == message["id"] for m in view.messages):
            view = await self.view(view.parent)
        return view


class InProcess(Client):
    def __init__(self, agent):
        self._graph = agent.graph

    def _config(self, checkpoint):
        chosen = {"checkpoint_ns": "", "checkpoint_id": checkpoint} if checkpoint else {}
        return {"configurable": {"thread_id": "t", **chosen}}

    async def view(self, checkpoint=None):
        state = await self._graph.aget_state(self._config(checkpoint))
        tasks = [{"result": task.result, "interrupts": task.interrupts} for task in state.tasks]
        plain = json.loads(to_json({"values": state.values, "next": state.next, "tasks": tasks}))
        configs = state.config, state.parent_config
        return _view(plain, *(c and c["configurable"].get("checkpoint_id") for c in configs))

    async def run(self, request, saw):
        given, checkpoint = None, request.checkpoint
        if request.answers:
            update = request.edited_reply and {"messages": [request.edited_reply]}
            given = Command(resume=request.answers, update=update)
        elif request.message:
            given = {"messages": [request.message]}
        if request.goes_back:
            base = await self.before(request.message)
            checkpoint, ids = base.checkpoint, [message["id"] for message in base.messages]
            if request.message["id"] in ids:
                given["messages"] += map(RemoveMessage, ids[1:])
        try:
            async with self._graph.stream_events(given, self._config(checkpoint)) as self._run:
                async for event in self._run:
                    saw(to_json(event["params"]["data"]))
        except ThreadBusy:
            raise Busy from None
        except RunAborted:
            return None
        except Exception as error:
            return error

    async def stop(self):
        self._run.abort()


class Site:
    """An ASGI app that passes requests to the current chat's app, and knows when it is idle."""

    def __init__(self):
        self._open, self._changed = 0, threading.Condition()

    def start(self, agent):
        # hypercorn sees a client leave only when it writes.
        self._app = create_app({"agent": agent.graph}, heartbeat=0.02, **agent.server_options)

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            return await send({"type": "lifespan.shutdown.complete"})
        self._count(+1)
        try:
            await self._app(scope, receive, send)
        finally:
            self._count(-1)

    def _count(self, change):
        with self._changed:
            self._open += change
            self._changed.notify_all()

    def wait_until_idle(self):
        with self._changed:
            assert self._changed.wait_for(lambda: not self._open, 10), "A request never ended."


class OverHttp(Client):
    def __init__(self, agent, site, http):
        self._agent, self._site, self._http = agent, site, http
        self.restart()

    def restart(self):
        self._site.start(self._agent)

    async def quiet(self):
        await anyio.to_thread.run_sync(self._site.wait_until_idle)

    async def view(self, checkpoint=None):
        response = await self._http.get("/threads/t/state" + (f"/{checkpoint}" * bool(checkpoint)))
        if response.status_code == 404:
            return View([], {}, False, None, None)
        state = response.raise_for_status().json()
        places = state["checkpoint"], state["parent_checkpoint"]
        return _view(state, *(place and place.get("checkpoint_id") for place in places))

    async def run(self, request, saw):
        path, body = await self.post_of(request)
        error = None
        async with self._http.stream("POST", path, json=body) as response:
            if response.status_code != 200:
                refusal = (await response.aread()).decode()
                if response.status_code == 409 and "run" in refusal:
                    raise Busy
                return f"{response.status_code} {refusal}"
            self.started(response)
            async with aclosing(response.aiter_lines()) as lines:
                async for line in lines:
                    data = line.removeprefix("data: ")
                    if data not in (line, "[DONE]") and saw(data):
                        error = self.read(json.loads(data)) or error
        return error

    def started(self, response):
        pass

    async def stop(self):
        (await self._http.post(self.cancel_path)).raise_for_status()


class LangGraphRoutes(OverHttp):
    can_take_over = True

    async def post_of(self, request):
        body = {"assistant_id": "agent", "stream_mode": ["values", "messages-tuple"]}
        body |= {"stream_subgraphs": True, "checkpoint_id": request.checkpoint}
        if request.answers:
            update = request.edited_reply and {"messages": [request.edited_reply]}
            body["command"] = {"resume": request.answers, "update": update}
        elif request.message:
            body["input"] = {"messages": [request.message]}
        if request.goes_back:
            body["checkpoint_id"] = (await self.before(request.message)).checkpoint
        body["multitask_strategy"] = "interrupt" if request.takes_over else "reject"
        self._started = anyio.Event()
        return "/threads/t/runs/stream", body

    def started(self, response):
        self.cancel_path = response.headers["content-location"] + "/cancel"
        self._started.set()

    async def stop(self):
        await self._started.wait()
        await super().stop()

    def read(self, event):
        return event.get("error") if isinstance(event, dict) else None


class _ChatClient(OverHttp):
    """It builds its own copy of the chat from the stream, and sends all of that each time."""

    trusted = False

    def __init__(self, agent, site, http):
        super().__init__(agent, site, http)
        self.chat = []

    def catch_up(self, view):
        if [m for m in self.chat if m["role"] == "user"] != [*map(self.users, view.asked)]:
            self.chat = []
            for message in view.messages:
                if message["type"] == "human":
                    self.chat.append(self.users(message))
                else:
                    self.load(message)

    def add(self, request):
        if request.goes_back:
            del self.chat[[m["id"] for m in self.chat].index(request.message["id"]) :]
        if request.message:
            self.chat.append(self.users(request.message))


class AgUi(_ChatClient):
    cancel_path = "/ag-ui/agent/t/cancel"

    def users(self, message):
        return {"id": message["id"], "role": "user", "content": text_of(message)}

    def load(self, message):
        if message["type"] == "tool":
            return self._add_result(message["id"], message["tool_call_id"], text_of(message))
        self._reply(message["id"])["content"] = text_of(message)
        for call in message.get("tool_calls", ()):
            self._add_call(message["id"], call["id"], call["name"], json.dumps(call["args"]))

    async def post_of(self, request):
        self.add(request)
        answers = (request.answers or {}).items()
        resume = [{"interruptId": id, "status": "resolved", "payload": yes} for id, yes in answers]
        if not answers:  # the client sends nothing while it has a question open
            passed_over = (await self.view()).questions.values()
            resume = [{"interruptId": id, "status": "cancelled"} for id in passed_over]
        body = {"threadId": "t", "runId": "r", "messages": self.chat, "resume": resume}
        return "/ag-ui/agent", body

    def read(self, event):
        owner = {key: event[key] for key in event.keys() & {"subagentRunId"}}
        match event["type"]:
            case "TEXT_MESSAGE_CONTENT":
                self._reply(event["messageId"], **owner)["content"] += event["delta"]
            case "TOOL_CALL_START":
                reply = event.get("parentMessageId", event["toolCallId"])
                self._add_call(reply, event["toolCallId"], event["toolCallName"], "", **owner)
            case "TOOL_CALL_ARGS":
                calls = {c["id"]: c for m in self.chat for c in m.get("toolCalls", ())}
                calls[event["toolCallId"]]["function"]["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                self._add_result(event["messageId"], event["toolCallId"], event["content"], **owner)
            case "RUN_ERROR":
                return event["message"]

    def _reply(self, id, **owner):
        if not any(message["id"] == id for message in self.chat):
            self.chat.append({"id": id, "role": "assistant", "content": "", **owner})
        return next(message for message in self.chat if message["id"] == id)

    def _add_call(self, reply, id, name, arguments, **owner):
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply(reply, **owner).setdefault("toolCalls", []).append(call)

    def _add_result(self, id, call, content, **owner):
        self.chat.append({"id": id, "role": "tool", "toolCallId": call, "content": content} | owner)


class AiSdk(_ChatClient):
    cancel_path = "/ai-sdk/agent/t/cancel"

    def users(self, message):
        parts = [{"type": "text", "text": text_of(message)}]
        return {"id": message["id"], "role": "user", "parts": parts}

    def load(self, message):
        self._open_reply(message["id"])
        if message["type"] == "tool":
            part = self._tool(message["tool_call_id"], message.get("name"))
            return part.update(state="output-available", output=text_of(message))
        self._parts.extend([{"type": "step-start"}, {"type": "text", "text": text_of(message)}])
        for call in message.get("tool_calls", ()):
            self._tool(call["id"], call["name"]).update(state="input-available", input=call["args"])

    async def post_of(self, request):
        self.add(request)
        resume = dict(request.answers or {})
        for part in self._parts:
            if part.get("state") == "approval-requested" and part["approval"]["id"] in resume:
                part["approval"]["approved"] = resume.pop(part["approval"]["id"])
                part["state"] = "approval-responded"
        trigger = "regenerate-message" if request.goes_back else "submit-message"
        body = {"id": "t", "trigger": trigger, "messages": self.chat, "resume": resume}
        return "/ai-sdk/agent", body

    def read(self, event):
        origin = event.get("providerMetadata")
        if "toolCallId" in event:
            part = self._tool(event["toolCallId"], event.get("toolName"))
            part |= {"callProviderMetadata": origin} if origin else {}
        match event["type"]:
            case "start":
                self._open_reply(event["messageId"])
            case "start-step":
                self._parts.append({"type": "step-start"})
            case "text-start":
                self._parts.append({"type": "text", "text": "", "providerMetadata": origin})
            case "text-delta":
                [p for p in self._parts if p["type"] == "text"][-1]["text"] += event["delta"]
            case "tool-input-available":
                part.update(state="input-available", input=event["input"])
            case "tool-approval-request":
                part.update(state="approval-requested", approval={"id": event["approvalId"]})
            case "tool-output-available":
                part.update(state="output-available", output=event["output"])
            case "tool-input-error" | "tool-output-error":
                part.update(state="output-error", errorText=event["errorText"])
            case "error":
                return event["errorText"]

    @property
    def _parts(self):
        return self.chat[-1]["parts"]

    def _open_reply(self, id):
        if self.chat[-1]["role"] != "assistant":
            self.chat.append({"id": id, "role": "assistant", "parts": []})

    def _tool(self, id, name):
        if not any(part.get("toolCallId") == id for part in self._parts):
            part = {"type": f"tool-{name}", "toolCallId": id, "state": "input-streaming"}
            self._parts.append(part)
        return next(part for part in self._parts if part.get("toolCallId") == id)
