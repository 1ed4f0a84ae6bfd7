import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

NODE = Path(__file__).with_name("node")


@pytest.fixture(scope="session")
def require():
    """Skips a test whose outside program is missing, except in CI, where that is a failure."""

    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("ANABRANCH_REQUIRE_ALL") else pytest.skip)(what)

    return check


@pytest.fixture(scope="session")
def node(require):
    """Runs a script of `node/`, and gives the JSON that it prints. A warning is a failure."""
    installed = shutil.which("node") and (NODE / "node_modules").is_dir()
    require(installed, "The Node clients are missing: run `npm install` in tests/server/node.")

    def run(script, *arguments):
        done = subprocess.run(["node", NODE / script, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    return run
