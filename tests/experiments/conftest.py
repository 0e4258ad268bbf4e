import shutil
import subprocess
import sys

import pytest
from runs import ROOT, sweep


@pytest.fixture(scope="session")
def finished(tmp_path_factory, data):
    """The sweep, run as its users run it."""
    out = tmp_path_factory.mktemp("run")
    command = [sys.executable, ROOT / "experiments" / "adaptive.py", *sweep(data, out, "--workers", "1")[1:]]
    done = subprocess.run(command, capture_output=True, text=True, cwd=out.parent)
    assert done.returncode == 0, done.stderr
    assert "adaptive, exact" in done.stdout
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")
