from pathlib import Path

import pytest
from mypy import api


@pytest.mark.timeout(180)
def test_the_run_is_typed_and_a_misspelt_projection_is_an_error(tmp_path):
    usage = Path(__file__).with_name("usage.py")
    report, _, status = api.run(["--strict", f"--cache-dir={tmp_path}", str(usage)])
    assert status == 0, report
