"""A support desk: triage hands a signed-in customer to billing or shipping, and they to each other.

    python examples/support_desk.py [asyncio|trio]

It needs `anabranch[mcp]`, and runs offline: the models are scripted, and this file is also the
carrier's MCP server. A real model is a function such as

    async def model(messages, tools):
        request = chat_request(messages, tools)
        create = client.chat.completions.create
        return await relay(create(model=..., stream=True, messages=[], extra_body=request))
"""

import re
import sqlite3
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated

import anyio
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field

from anabranch import (
    START,
    Command,
    Message,
    MessagesState,
    Runtime,
    StateGraph,
    Tool,
    ToolError,
    ToolNode,
    ToolRuntime,
    interrupt,
    tools_condition,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.mcp import load_tools
from anabranch.testing import ScriptedModel, ScriptedReply

KEPT_TURNS = 2
ROLES = {
    "triage": "You find out what the customer needs, and hand over to a specialist.",
    "billing": "You handle orders and refunds.",
    "shipping": "You find parcels.",
}

type Model = Callable[[list[Message], ToolNode], Awaitable[Message]]


class Desk(MessagesState, total=False):
    agent: str
    """Who has the customer, and so gets their next message."""


@dataclass
class Session:
    """The run's context. No model sees it, and no checkpoint holds it."""

    user: str
    db: sqlite3.Connection
    model: Model
    fallback: Model
    token_budget: int


# Tools


async def my_orders(runtime: ToolRuntime[Session]):
    """List the customer's orders."""
    query = "SELECT id, item, paid, refunded, parcel FROM orders WHERE user = ?"
    return [dict(row) for row in runtime.context.db.execute(query, [runtime.context.user])]


async def refund(order: int, amount: Annotated[int, Field(gt=0)], runtime: ToolRuntime[Session]):
    """Refund part or all of an order, in EUR."""
    with runtime.context.db as db:
        done = db.execute(
            "UPDATE orders SET refunded = refunded + :amount "
            "WHERE id = :order AND user = :user AND refunded + :amount <= paid",
            {"amount": amount, "order": order, "user": runtime.context.user},
        )
    if not done.rowcount:
        raise ToolError("The customer has no such order, or paid less for it.")
    return f"Refunded {amount} EUR of order {order}."


def hand_off(to):
    async def transfer():
        return f"Now with {to}.", Command(graph=Command.PARENT, goto=to, update={"agent": to})

    return Tool(transfer, name=f"transfer_to_{to}", description=f"Hand the customer to {to}.")


async def approve_refunds(request, execute):
    """A supervisor answers with the arguments to use, or with None to decline."""
    call = request.tool_call
    if call["name"] == "refund":
        if (args := interrupt(call["args"])) is None:
            raise ToolError("A supervisor declined this refund.")
        request = request.override(tool_call={**call, "args": args})
    return await execute(request)


# The graph


def trimmed(chat):
    """The last few turns. The thread keeps them all."""
    starts = [at for at, message in enumerate(chat) if message.role == "human"]
    return chat[starts[-KEPT_TURNS:][0] :]


def agent(name, *own_tools):
    hand_offs = [hand_off(other) for other in ROLES if other not in (name, "triage")]
    tools = ToolNode([*own_tools, *hand_offs], wrap_tool_call=approve_refunds)

    async def model(state: Desk, runtime: Runtime[Session]):
        session, chat = runtime.context, state["messages"]
        if sum(m.usage["total_tokens"] for m in chat if m.usage) >= session.token_budget:
            return {
                "messages": [Message("ai", "This chat is at its limit. Please start a new one.")]
            }
        prompt = [Message("system", ROLES[name]), *trimmed(chat)]
        try:
            return {"messages": [await session.model(prompt, tools)]}
        except Exception:  # Stop and pauses are no `Exception`s, and pass
            return {"messages": [await session.fallback(prompt, tools)]}

    builder = StateGraph(Desk).add_node(model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile()


def build(carrier_tools):
    return (
        StateGraph(Desk, context_schema=Session)
        .add_node("triage", agent("triage"))
        .add_node("billing", agent("billing", my_orders, refund))
        .add_node("shipping", agent("shipping", my_orders, *carrier_tools))
        .add_conditional_edges(START, lambda state: state.get("agent", "triage"), list(ROLES))
        .compile(InMemorySaver())
    )


# The front end


def show(text):  # a model's text must not control the terminal
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), end="", flush=True)


async def turn(desk, thread, session, input, stop_at=None):
    """Show a run as it goes, and give its questions. `stop_at` is the word to press Stop at."""
    async with desk.stream_events(input, thread, context=session) as run:
        async for speaker in run.subgraphs:
            async for kind, item in speaker.interleave("messages", "tool_calls"):
                if kind == "tool_calls":
                    await show_call(item)
                elif await show_reply(speaker.graph_name, item, stop_at):
                    return []  # leaving the block stops the run, and the thread keeps what was said
        return await run.interrupts


async def show_reply(speaker, message, stop_at):
    """Gives whether the customer pressed Stop."""
    said = ""
    async for delta in message.text:
        show(delta if said else f"{speaker}: {delta}")
        said += delta
        if stop_at and stop_at in said:
            show("[stopped]\n")
            return True
    if said:
        show("[broke off]\n" if message.status == "failed" else "\n")
    return False


async def show_call(call):
    show(f"  {call.name} {call.input}\n")
    async for progress in call:
        show(f"    {progress['message']}\n")
    result = (await call.output).text if call.status == "completed" else call.error
    show(f"    {result or 'Waits for a supervisor.'}\n")


# What stands in for the world


def run_carrier():
    server = MCPServer("carrier", log_level="WARNING")

    @server.tool()
    async def track(parcel: str, context: Context) -> str:
        """Find a parcel by its number."""
        await context.report_progress(1, 2, "Asking the depot...")
        return f"Parcel {parcel} is in Bergen."

    server.run()


def open_shop():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    db.executescript("""
        CREATE TABLE orders (id, user, item, paid, refunded, parcel);
        INSERT INTO orders VALUES
            (1, 'u1', 'kettle', 60, 0, 'P1'),
            (2, 'u1', 'teapot', 30, 0, 'P2'),
            (3, 'u2', 'piano', 900, 0, 'P3');
    """)
    return db


def scripted_models():
    def reply(text="", tool=None, **args):
        calls = [{"name": tool, "args": args}] if tool else []
        return ScriptedReply(
            text, tool_calls=calls, usage={"input_tokens": 90, "output_tokens": 10}
        )

    first = ScriptedModel(
        reply("Billing can help.", "transfer_to_billing"),
        reply(tool="my_orders"),
        reply(tool="refund", order=1, amount=60),
        reply("We have refunded 25 EUR for the dent."),
        reply(tool="transfer_to_shipping"),
        reply(tool="track", parcel="P2"),
        ScriptedReply("Your teapot ", error=ConnectionError("The provider went away.")),
        reply("A parcel first goes to the depot, " + "and then to another depot, " * 500),
        reply("By van."),
    )
    return first, ScriptedModel(reply("Your teapot is in Bergen."))


async def main():
    first, second = scripted_models()
    thread = {"configurable": {"thread_id": "ticket-1"}}
    carrier = StdioServerParameters(command=sys.executable, args=[__file__, "carrier"])
    async with Client(carrier) as client:
        desk = build(await load_tools(client, timeout=30))
        with closing(open_shop()) as db:
            session = Session(
                "u1",
                db,
                model=lambda messages, tools: first.ainvoke(messages),
                fallback=lambda messages, tools: second.ainvoke(messages),
                token_budget=800,
            )

            async def say(text, stop_at=None):
                show(f"\ncustomer: {text}\n")
                return await turn(desk, thread, session, {"messages": [text]}, stop_at)

            (question,) = await say("My kettle came with a dent.")
            show("supervisor: Make it 25 EUR.\n")
            await turn(desk, thread, session, Command(resume=question.value | {"amount": 25}))
            await say("And where is my teapot?")
            await say("How do parcels travel?", stop_at="depot")
            await say("In short, please.")
            await say("Tell me more.")
    return (await desk.aget_state(thread)).values, first.requests


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["carrier"]:
            run_carrier()
        case [] | ["asyncio" | "trio"] as backend:
            anyio.run(main, backend=backend[0] if backend else "asyncio")
        case _:
            sys.exit(__doc__)
