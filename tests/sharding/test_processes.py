"""What needs processes of its own: JAX fixes its devices when it starts."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("config.option.devices", reason="runs without --devices"),
]


def start(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def outputs(*processes):
    try:
        texts = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(texts)
    return texts


def test_eight_simulated_devices(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (text,) = outputs(start("pytest", "-q", "--devices", 8, "tests/sharding"))
    assert " passed" in text


def test_two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    texts = outputs(*(start("tests.support.process", port, index) for index in range(2)))
    assert [text.count("equal:") for text in texts] == [6, 6]
