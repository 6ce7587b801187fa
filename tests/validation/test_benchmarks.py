"""The benchmarks' harness, with a stand-in for Stream."""

import importlib
import json
import re
import subprocess
import sys

import pytest

from checkout import ROOT, shared


def test_limits_come_from_the_peers_time_and_a_miss_fails(tmp_path):
    timing = json.dumps({"cpu_s": 0.5, "latency_cycles": 7, "version": "stand-in"})
    peer = tmp_path / "python"
    peer.write_text(f"#!/bin/sh\necho '{timing}' > \"$4\"\n")
    peer.chmod(0o755)
    options = ["--case", "resnet18", "--files", shared("third_party/stream"), "--stream-python", peer]
    options += ["--repeats", "1"]
    finished = subprocess.run(
        [sys.executable, ROOT / "benchmarks/stream_peer.py", *options], capture_output=True, text=True
    )
    assert (finished.returncode, finished.stderr) == (1, "")
    timed_rows = re.findall(r"resnet18, (cold|warm).* ([\d.]+) s +MISSED +S / 100", finished.stdout)
    assert timed_rows == [("cold", "0.005"), ("warm", "0.005"), ("warm", "0.005")]


@pytest.mark.parametrize(("limit", "verdict"), [(2, "met"), (1.99, "MISSED"), (None, "not judged")])
def test_a_row_is_met_only_within_a_known_limit(monkeypatch, limit, verdict):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    assert importlib.import_module("stream_peer").Row("work", 2, "s", limit).verdict == verdict


def test_a_design_is_compared_with_the_fastest_smaller_one(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    slowdowns = importlib.import_module("monotonic").slowdowns
    assert slowdowns([200, 100, 102, 104, 90]) == pytest.approx([0, 0, 0.02, 0.04, 0])
