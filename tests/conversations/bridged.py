"""The agent as a LangGraph graph. LangChain's models send its history as it is, with no repair."""

from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver as LangGraphSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send, interrupt
from model_server import langchain_model

from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.langgraph import from_langgraph
from conversations.agents import tools_of
from conversations.provider import URL, Provider


class BridgedAgent:
    native = nested = False

    def __init__(self, api, world, chance):
        # One task for each call, as `create_agent` has it, or one for all of a reply's calls.
        apart = chance.random() < 0.5
        # LangGraph runs the calls of a flawed reply, and matches a task's answers by their order.
        self.provider = Provider(api, world, chance, flawed=False, most_questions=3 if apart else 1)
        tools = [*map(tool, tools_of(world, interrupt))]
        chat = langchain_model(api, URL, http_async_client=self.provider.http_client())
        chat = chat.bind_tools(tools)

        async def model(state):
            return {"messages": [await chat.ainvoke(state["messages"], stream=True)]}

        async def route(state):
            if not (calls := state["messages"][-1].tool_calls):
                return END
            return [Send("tools", [call]) for call in calls] if apart else "tools"

        builder = StateGraph(MessagesState).add_node(model)
        builder.add_node(ToolNode(tools))
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges("model", route)
        self.task_results = set()
        """The receipts of finished tasks. On a resume, LangGraph runs all other calls again."""
        self.graph = from_langgraph(builder.compile(_MortalSaver(world, self.task_results)))
        self.server_options = {"checkpointer": InMemorySaver()}  # its records outlast a restart


class _MortalSaver(LangGraphSaver):
    def __init__(self, world, task_results):
        super().__init__()
        self._world, self._task_results = world, task_results

    def put(self, config, checkpoint, *rest):
        if self._world.takes_write(repr(checkpoint["channel_values"])):
            return super().put(config, checkpoint, *rest)
        return config

    def put_writes(self, config, writes, *rest):
        if self._world.takes_write(repr(writes)):
            self._task_results |= self._world.ledger.receipts_in(repr(dict(writes).get("messages")))
            super().put_writes(config, writes, *rest)
