import re
import subprocess
import sys
from pathlib import Path


def test_a_short_chaos_run_loses_and_changes_nothing(tiny_model):
    script = Path(__file__).parents[2] / "scripts/chaos.py"
    command = [sys.executable, script, "--requests", "80", "--seed", "0", "--model", tiny_model]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^[1-9]\d* failovers, \d+ moves, [1-9]\d* broken transfers", result.stdout, re.MULTILINE)
