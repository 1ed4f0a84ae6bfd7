import os

import pytest

# LangChain packages are test peers here: they must never phone home.
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def require():
    """Skips a test whose outside program is missing, except in CI, where that is a failure."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("ANABRANCH_REQUIRE_ALL") else pytest.skip)(what)

    return check
