import subprocess
import sys
from functools import partial
from typing import Annotated, Literal

import pytest
from langchain_core.tools import InjectedToolArg
from pydantic import Field

from anabranch import RunConfig, Tool, ToolNode


def forecast(city: str, days: Annotated[int, Field(le=7)] = 1, unit: Literal["C", "F"] = "C"):
    """Get the forecast.

    It is often wrong.

    Args:
        city: Where.
    """


def test_the_schema_comes_from_the_signature_and_docstring():
    tool = Tool.of(forecast)
    assert (tool.name, tool.description) == ("forecast", "Get the forecast.\n\nIt is often wrong.")
    assert tool.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["city"],
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "default": 1, "maximum": 7},
            "unit": {"type": "string", "default": "C", "enum": ["C", "F"]},
        },
    }
    assert Tool.of(tool) is tool


def test_what_a_partial_fixes_is_hidden():
    assert list(Tool(partial(forecast, "Oslo", unit="F")).parameters["properties"]) == ["days"]


def opaque(process: subprocess.Popen): ...
def positional(*cities): ...


@pytest.mark.parametrize(
    ("tools", "error", "text"),
    [
        (forecast, TypeError, "list of tools"),
        (["forecast"], TypeError, "function or a Tool"),
        ([lambda: 1], ValueError, "has no name"),
        ([forecast, forecast], ValueError, "Two tools are named 'forecast'"),
        ([opaque], TypeError, "schema for the tool 'opaque'"),
        ([positional], TypeError, "'cities' by position"),
    ],
)
def test_bad_tools_are_refused(tools, error, text):
    with pytest.raises(error, match=text):
        ToolNode(tools)


def test_only_making_a_tool_needs_the_extra():
    code = (
        "import sys; sys.modules.update(pydantic=None, docstring_parser=None, jiter=None)\n"
        "from anabranch import *\n"
        "Tool(print)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("pip install 'anabranch[tools]'\n")


def test_a_model_is_never_offered_an_argument_that_was_meant_to_be_injected():
    def refund(amount: int, user: Annotated[str, InjectedToolArg]): ...

    def configured(amount: int, config: RunConfig): ...

    for function, name in ((refund, "user"), (configured, "config")):
        with pytest.raises(TypeError, match=f"would set '{name}'"):
            Tool(function)
    assert list(Tool(partial(refund, user="u1")).parameters["properties"]) == ["amount"]
