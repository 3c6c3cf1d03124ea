"""Two real processes, on the loopback address."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import problem

import gradfit

X, y = problem(1000)
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] + 1e6, "kind": np.repeat(["q", "r", "p", "q"], 250), "y": y})
SCRIPT = """
import itertools, json, os, signal, sys, numpy as np, pandas as pd, gradfit
from gradfit.data.hosts import connect
me = connect(sys.argv[1], 2, int(sys.argv[2]))
def attempt(*data, **options):
    try:
        print("RESULT", json.dumps(gradfit.fit(*data, distributed=True, **options).theta.tolist()), flush=True)
    except ValueError as error:
        print("RESULT", json.dumps(str(error)), flush=True)
endless = itertools.repeat((np.random.rand(10**5, 20), np.random.rand(10**5)))
"""


def together(folder, *commands):
    """Run both commands, where ADDRESS stands for the coordinator's. Returns (status, stdout, stderr) for each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder, "env": environment}
    children = [
        subprocess.Popen([sys.executable, *(part.replace("ADDRESS", address) for part in command)], **pipes)
        for command in commands
    ]
    try:
        outputs = [child.communicate(timeout=90) for child in children]
        return [(child.returncode, *output) for child, output in zip(children, outputs, strict=True)]
    finally:
        for child in children:
            child.kill()


def scripts(folder, body):
    return together(folder, *(["-c", SCRIPT + body, "ADDRESS", str(index)] for index in range(2)))


def commands(folder, *files):
    shared = ["--target", "y", "--json", "--save", "model.json", "--coordinator", "ADDRESS", "--processes", "2"]
    return together(
        folder, *(["-m", "gradfit", "fit", name, *shared, "--process-id", str(i)] for i, name in enumerate(files))
    )


def test_unequal_shares_give_everyone_the_same_model_and_bad_input_ends_everyone(tmp_path):
    FRAME.to_pickle(tmp_path / "frame.pickle")
    body = """
frame = pd.read_pickle("frame.pickle")
attempt(frame[300:] if me else frame[:300], target="y")
attempt(frame if me else None, target="y")
attempt(frame[:0] if me else frame, target="y")
attempt([([1, 2, 3], [1, np.nan, 3])] if me else endless)
attempt(frame, target="y", l2=-me)
"""
    results = [
        [json.loads(line[7:]) for line in out.splitlines() if line.startswith("RESULT")]
        for _, out, _ in scripts(tmp_path, body)
    ]
    assert results[0] == results[1]
    *thetas, bad_value, bad_option = results[0]
    np.testing.assert_allclose(thetas, [gradfit.fit(FRAME, target="y").theta] * 3, rtol=1e-10)
    assert bad_value.startswith("process 1: y has NaN at row 1")
    assert bad_option.startswith("process 1: l2")


def test_a_killed_process_makes_the_other_fail(tmp_path):
    body = """
def doomed():
    yield from itertools.islice(endless, 3)
    os.kill(os.getpid(), signal.SIGKILL)
attempt(doomed() if me else endless)
"""
    (status, out, _), _ = scripts(tmp_path, body)
    assert status != 0
    assert "RESULT" not in out


def test_the_command_saves_only_a_model_of_all_the_data(tmp_path):
    FRAME[:300].to_csv(tmp_path / "0.csv", index=False)
    FRAME[300:].to_csv(tmp_path / "1.csv", index=False)
    (status, out, _), other = commands(tmp_path, "0.csv", "1.csv")
    assert (status, other[:2]) == (0, (0, ""))
    assert json.loads(out)["rows"] == 1000
    assert gradfit.load(tmp_path / "model.json").theta == pytest.approx(gradfit.fit(FRAME, target="y").theta, rel=1e-10)

    before = (tmp_path / "model.json").read_bytes()
    for status, _, err in commands(tmp_path, "0.csv", "absent.csv"):
        assert status == 2
        assert "process 1: no such file: absent.csv" in err
    assert (tmp_path / "model.json").read_bytes() == before
