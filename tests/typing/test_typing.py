from pathlib import Path

import pytest
from mypy import api


@pytest.mark.timeout(180)
def test_correct_programs_pass_and_mistakes_are_errors(tmp_path):
    files = [str(Path(__file__).with_name(name)) for name in ("usage.py", "graphs.py")]
    report, _, status = api.run(["--strict", f"--cache-dir={tmp_path}", *files])
    assert status == 0, report
