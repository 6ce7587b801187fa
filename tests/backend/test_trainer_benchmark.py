"""The harness of benchmarks/train_step.py, with a stand-in for PyTorch."""

import json
import subprocess
import sys

from checkout import ROOT


def test_a_missed_goal_fails(tmp_path):
    # Torchvision's ResNet-18 has 11,689,512 parameters with 1,000 classes, of 513 each.
    timing = json.dumps({"step_s": 1e-4, "parameters": 11_689_512 - 990 * 513})
    peer = tmp_path / "python"
    peer.write_text(f"#!/bin/sh\necho '{timing}'\n")
    peer.chmod(0o755)
    options = ["--case", "resnet18", "--steps", "1", "--torch-python", peer]
    finished = subprocess.run(
        [sys.executable, ROOT / "benchmarks/train_step.py", *options], capture_output=True, text=True
    )
    assert (finished.returncode, finished.stderr) == (1, "")
    assert "times as long; the goal is at most 4" in finished.stdout
