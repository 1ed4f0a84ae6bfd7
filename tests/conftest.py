import os
import signal

import pytest

# LangChain packages are test peers here: they must never phone home.
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One more than there are cores, as many tests wait for servers and other processes."""
    return os.process_cpu_count() + 1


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
