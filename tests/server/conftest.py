import json
import shutil
import subprocess
from pathlib import Path

import pytest

NODE = Path(__file__).with_name("node")


@pytest.fixture(scope="session")
def node(require):
    """Runs a script of `node/`, and gives the JSON that it prints. A warning is a failure."""
    installed = shutil.which("node") and (NODE / "node_modules").is_dir()
    require(installed, "The Node clients are missing: run `npm install` in tests/server/node.")

    def run(script, *arguments):
        done = subprocess.run(["node", NODE / script, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return json.loads(done.stdout)

    return run
