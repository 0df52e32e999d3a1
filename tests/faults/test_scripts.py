"""The scripts that check a cluster at length."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_a_short_chaos_run_loses_and_changes_nothing(tiny_model):
    """This seed kills, freezes and cuts off decode workers, and cuts and stalls transfers."""
    command = [sys.executable, SCRIPTS / "chaos.py", "--requests", "100", "--seed", "475", "--model", tiny_model]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^[1-9]\d* failovers, \d+ moves, [1-9]\d* broken transfers", result.stdout, re.MULTILINE)


def test_the_soak_tells_a_leak_from_a_warm_up():
    soak = runpy.run_path(str(SCRIPTS / "soak.py"))
    is_flat, usage = soak["is_flat"], soak["Usage"]
    assert is_flat("warming", [usage(400 + min(sample, 30), 300, 20) for sample in range(200)])
    assert not is_flat("memory", [usage(400 + sample / 10, 300, 20) for sample in range(200)])
    assert not is_flat("descriptors", [usage(400, 300, 20 + sample // 20) for sample in range(200)])
