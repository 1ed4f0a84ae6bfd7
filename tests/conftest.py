import os

import pytest

# LangChain packages are test peers here: they must never phone home.
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param
