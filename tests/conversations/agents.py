"""A stock agent, alone and as a subgraph. One tool acts at once, and one asks first."""

from support import chain
lazy from anthropic import AsyncAnthropic
lazy from openai import AsyncOpenAI

from anabranch import START, MessagesState, StateGraph, ToolNode, interrupt, tools_condition
from anabranch.checkpoint import InMemorySaver
from conversations.provider import URL, Provider
from conversations.world import MortalSaver
lazy from anabranch.integrations import anthropic, openai


def tools_of(world, ask):
    """They have defaults, so that a call which was cut off before its arguments could run."""

    async def pay(ref: str = "", amount: int = 0):
        """Pay a bill."""
        return await world.transfer(ref, amount)

    async def refund(ref: str = "", amount: int = 0):
        """Refund an order, if the user agrees."""
        return await world.transfer(ref, amount) if ask(ref) else "The user declined."

    return [pay, refund]


class Agent:
    native = True
    nested = False
    server_options = frozendict()

    def __init__(self, api, world, chance, store=None):
        self.provider = Provider(api, world, chance)
        tools = ToolNode(tools_of(world, interrupt))
        ask = _model(api, self.provider.http_client(), tools)

        async def model(state):
            return {"messages": [await ask(state["messages"])]}

        builder = StateGraph(MessagesState).add_node(model).add_node(tools)
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges("model", tools_condition)
        if self.nested:
            builder = chain(MessagesState, agent=builder.compile())
        self.graph = builder.compile(MortalSaver(store or InMemorySaver(), world))


class NestedAgent(Agent):
    nested = True


def _model(api, http_client, tools):
    options = {"api_key": "none", "max_retries": 0, "http_client": http_client}
    if api == "anthropic":
        create = AsyncAnthropic(base_url=URL.removesuffix("/v1"), **options).messages.create
        relay, request, extra = anthropic.relay, anthropic.messages_request, {"max_tokens": 99}
    else:
        client, relay, extra = AsyncOpenAI(base_url=URL, **options), openai.relay, {}
        create = (client.chat.completions if api == "chat" else client.responses).create
        request = openai.chat_request if api == "chat" else openai.responses_request
    return lambda chat: relay(create(model="m", stream=True, **extra, **request(chat, tools)))
