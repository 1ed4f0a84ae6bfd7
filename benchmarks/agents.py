"""The same agent, with one tool, on each library, written as that library's docs have it.

Each function takes an API's name and its SDK's client, and gives `turn(history, question)`. That
streams one turn, and returns how many tokens of text arrived and the messages that it added.
"""

import json

import agents
import pydantic_ai
from agents.extensions.models.any_llm_model import AnyLLMModel
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from anabranch import START, MessagesState, StateGraph, ToolNode, tools_condition
from anabranch.integrations import anthropic, openai
from benchmarks.graphs import count
from benchmarks.provider import RESULT, WORD

agents.set_tracing_disabled(True)
pydantic_ai.BANNER_ENABLED = False


async def weather(city: str) -> str:
    """Get the weather in a city."""
    return RESULT


def anabranch_graph(api, client):
    tools = ToolNode([weather])

    async def chat(state):
        request = openai.chat_request(state["messages"], tools)
        stream = client.chat.completions.create(
            model="m", stream=True, messages=[], extra_body=request
        )
        return {"messages": [await openai.relay(stream)]}

    async def responses(state):
        request = openai.responses_request(state["messages"], tools)
        stream = client.responses.create(model="m", stream=True, input=[], extra_body=request)
        return {"messages": [await openai.relay(stream)]}

    async def messages(state):
        request = anthropic.messages_request(state["messages"], tools)
        stream = client.messages.create(model="m", max_tokens=1000, stream=True, **request)
        return {"messages": [await anthropic.relay(stream)]}

    model = {"chat": chat, "responses": responses, "anthropic": messages}[api]
    builder = StateGraph(MessagesState).add_node("model", model).add_node(tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile()


def anabranch_agent(api, client, transformers=()):
    graph = anabranch_graph(api, client)

    async def turn(history, question):
        given = {"messages": [*history, question]}
        async with graph.stream_events(given, transformers=transformers) as run:
            return await count(run.tokens), (await run.output)["messages"][len(history) :]

    return turn


def openai_agent(api, client):
    if api == "anthropic":  # its adapter makes a client of its own
        model = AnyLLMModel("anthropic/m", base_url=str(client.base_url), api_key=client.api_key)
    elif api == "chat":
        model = agents.OpenAIChatCompletionsModel("m", client)
    else:
        model = agents.OpenAIResponsesModel("m", client)
    agent = agents.Agent("agent", model=model, tools=[agents.function_tool(weather)])

    async def turn(history, question):
        asked, tokens = {"role": "user", "content": question}, 0
        run = agents.Runner.run_streamed(agent, [*history, asked])
        async for event in run.stream_events():
            if event.type == "raw_response_event":
                tokens += event.data.type == "response.output_text.delta"
        return tokens, [asked, *(item.to_input_item() for item in run.new_items)]

    return turn


def langgraph_graph(api, client):
    if api == "anthropic":
        model = ChatAnthropic(model="m", max_tokens=1000, api_key="none", async_client=client)
    else:
        model = ChatOpenAI(
            model="m",
            api_key="none",
            base_url=str(client.base_url),
            root_async_client=client,
            async_client=client.chat.completions,
            stream_usage=True,
            use_responses_api=api == "responses",
        )
    return create_agent(model, [weather])


def langgraph_agent(api, client):
    graph = langgraph_graph(api, client)

    async def turn(history, question):
        given, tokens = {"messages": [*history, question]}, 0
        async for mode, data in graph.astream(given, stream_mode=["messages", "values"]):
            if mode == "values":
                state = data
            else:
                tokens += data[0].text == WORD
        return tokens, state["messages"][len(history) :]

    return turn


def pydantic_agent(api, client):
    if api == "anthropic":
        model = AnthropicModel("m", provider=AnthropicProvider(anthropic_client=client))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind("m", provider=OpenAIProvider(openai_client=client))
    agent = pydantic_ai.Agent(model, tools=[weather])

    async def turn(history, question):
        async with agent.run_stream(question, message_history=history) as run:
            tokens = await count(run.stream_text(delta=True, debounce_by=None))
        return tokens, run.new_messages()

    return turn


def bare_sdk(api, client):
    """A loop by hand over the SDK's events. It knows that the first reply is one call."""
    about = {"name": "weather", "description": weather.__doc__}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

    async def chat(history):
        tools = [{"type": "function", "function": about | {"parameters": schema}}]
        words, pieces = [], []
        async for chunk in await client.chat.completions.create(
            model="m", stream=True, messages=history, tools=tools
        ):
            for choice in chunk.choices:
                if choice.delta.content:
                    words.append(choice.delta.content)
                pieces += choice.delta.tool_calls or ()
        if words:
            return len(words), [{"role": "assistant", "content": "".join(words)}]
        args = "".join(piece.function.arguments for piece in pieces)
        function = {"name": "weather", "arguments": args}
        call = {"id": pieces[0].id, "type": "function", "function": function}
        result = {"tool_call_id": call["id"], "content": await weather(**json.loads(args))}
        return 0, [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", **result}]

    async def responses(history):
        tools, tokens = [{"type": "function", **about, "parameters": schema}], 0
        async for event in await client.responses.create(
            model="m", stream=True, input=history, tools=tools
        ):
            tokens += event.type == "response.output_text.delta"
        item = event.response.output[0].to_dict()
        if tokens:
            return tokens, [item]
        output = await weather(**json.loads(item["arguments"]))
        result = {"type": "function_call_output", "call_id": item["call_id"], "output": output}
        return 0, [item, result]

    async def messages(history):
        tools, deltas = [about | {"input_schema": schema}], []
        async for event in await client.messages.create(
            model="m", max_tokens=1000, stream=True, messages=history, tools=tools
        ):
            if event.type == "content_block_start":
                block = event.content_block.to_dict()
            elif event.type == "content_block_delta":
                deltas.append(event.delta)
        reply = {"role": "assistant", "content": [block]}
        if block["type"] == "text":
            block["text"] = "".join(delta.text for delta in deltas)
            return len(deltas), [reply]
        block["input"] = json.loads("".join(delta.partial_json for delta in deltas))
        result = {"tool_use_id": block["id"], "content": await weather(**block["input"])}
        return 0, [reply, {"role": "user", "content": [{"type": "tool_result", **result}]}]

    ask = {"chat": chat, "responses": responses, "anthropic": messages}[api]

    async def turn(history, question):
        added = [{"role": "user", "content": question}]
        for _ in range(2):
            tokens, more = await ask([*history, *added])
            added += more
        return tokens, added

    return turn
