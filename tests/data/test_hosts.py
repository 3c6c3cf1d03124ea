"""Two real processes, on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import problem

import gradfit

pytestmark = pytest.mark.processes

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


def results(out):
    return [json.loads(line[7:]) for line in out.splitlines() if line.startswith("RESULT")]


def commands(folder, *own):
    """Each process's own arguments are one string."""
    shared = ["--target", "y", "--json", "--save", "model.json", "--coordinator", "ADDRESS", "--processes", "2"]
    return together(
        folder,
        *(["-m", "gradfit", "fit", *words.split(), *shared, "--process-id", str(i)] for i, words in enumerate(own)),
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
    first, second = (results(out) for _, out, _ in scripts(tmp_path, body))
    assert first == second
    *thetas, bad_value, bad_option = first
    np.testing.assert_allclose(thetas, [gradfit.fit(FRAME, target="y").theta] * 3, rtol=1e-10)
    assert bad_value.startswith("process 1: y has NaN at row 1")
    assert bad_option.startswith("process 1: l2")


def test_options_must_mean_the_same_everywhere_and_sigterm_ends_a_process(tmp_path):
    FRAME.assign(w=2.0).to_pickle(tmp_path / "frame.pickle")
    # Each case holds process 0's options, then process 1's.
    unlike = [
        ("l2", "dict(l2=0), dict(l2=1)"),
        ("l2", "dict(l2=1), dict(l2=1 + 1e-12)"),
        ("intercept", "{}, dict(intercept=False)"),
        ("dtype", "{}, dict(dtype='float32')"),
        ("theta0", "dict(theta0=[1, 2, 3]), dict(theta0=[1, 2, 4])"),
        ("method", "{}, dict(method=optax.sgd(0.1))"),
        ("method", "dict(method=optax.adam(0.1)), dict(method=optax.adam(0.1, b1=0.8))"),
        ("learning_rate", "dict(learning_rate=drop(500)), dict(learning_rate=drop(600))"),
        ("weights", "dict(weights='w'), {}"),
        ("features", "{}, dict(features=['a'])"),
        ("target", "{}, dict(target='w')"),
    ]
    alike = [
        "{}, dict(l2=0, method='auto', tol=1e-10, max_steps=1e5, theta0='zeros', dtype=np.float64, seed=None)",
        "dict(l2=1, theta0=[1, 2, 3]), dict(l2=np.float32(1), theta0=jax.numpy.arange(1.0, 4)[:, None])",
        "dict(history=True, progress=False, theta0=np.zeros(3)), dict(device='cpu', missing='raise')",
        "dict(weights='w'), dict(weights=np.arange(1000), features=['b', 'a'])",
        "dict(method=optax.sgd(1), tol=0, max_steps=0), dict(method=optax.sgd(1.0), tol=0, max_steps=0)",
        "dict(learning_rate=drop(500), precondition='scale'), dict(learning_rate=drop(500), precondition='scale')",
    ]
    body = f"""
import jax, optax, time
assert jax.config.jax_enable_preemption_service
frame, usual = pd.read_pickle("frame.pickle"), dict(target="y", features=["a", "b"])
drop = lambda step: optax.piecewise_constant_schedule(0.5, {{step: 0.5}})
for options in [{", ".join(f"({pair})" for pair in [*(pair for _, pair in unlike), *alike])}]:
    attempt(frame, **usual | options[me])
attempt(None if me else frame, **usual, weights=None if me else "w")
open(f"done{{me}}", "w").close()
while not os.path.exists(f"done{{1 - me}}"):
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(5)
"""
    (status, out, err), (other_status, other_out, _) = scripts(tmp_path, body)
    messages, thetas = results(out)[: len(unlike)], results(out)[len(unlike) :]
    assert [str(message).partition(" differs")[0] for message in messages] == [name for name, _ in unlike], err
    assert messages[0].startswith("l2 differs between processes 0 and 1 (0 and 1)")
    assert messages == results(other_out)[: len(unlike)]
    assert [type(theta) for theta in thetas] == [list] * (len(alike) + 1), thetas
    np.testing.assert_allclose(thetas, results(other_out)[len(unlike) :], rtol=1e-9)
    # The one that is slower may first be ended by the loss of the other.
    assert -signal.SIGTERM in (status, other_status)
    assert 0 not in (status, other_status)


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
    (status, out, _), other = commands(tmp_path, "0.csv --plot fit.png", "1.csv")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
    assert (status, other[:2]) == (0, (0, ""))
    assert json.loads(out)["rows"] == 1000
    assert gradfit.load(tmp_path / "model.json").theta == pytest.approx(gradfit.fit(FRAME, target="y").theta, rel=1e-10)

    before = (tmp_path / "model.json").read_bytes()
    for status, _, err in commands(tmp_path, "0.csv", "absent.csv"):
        assert status == 2
        assert "process 1: no such file: absent.csv" in err
    for status, _, err in commands(tmp_path, "0.csv", "model.json"):
        assert status == 2
        assert "process 1: writing to model.json would overwrite an input" in err
    assert (tmp_path / "model.json").read_bytes() == before


def test_two_processes_cross_validate_as_one_does(tmp_path):
    frame = FRAME.assign(site=np.arange(1000) % 3)
    frame[:400].to_csv(tmp_path / "first.csv", index=False)
    frame[400:].to_csv(tmp_path / "second.csv", index=False)
    (status, out, _), _ = commands(tmp_path, *(f"{name}.csv --l1 cv --folds site" for name in ("first", "second")))
    expected = gradfit.path(frame, target="y", folds="site")
    assert (status, json.loads(out)["l1"]) == (0, pytest.approx(expected.best_value))
    np.testing.assert_allclose(gradfit.load(tmp_path / "model.json").theta, expected.best.theta, rtol=1e-7)


def test_two_processes_fit_other_losses_as_one_does(tmp_path):
    body = """
X, y = gradfit.synthetic(30_000, 3).arrays()
for loss in ("huber", "absolute"):
    attempt(*((X[9_000:], y[9_000:]) if me else (X[:9_000], y[:9_000])), loss=loss)
"""
    X, y = gradfit.synthetic(30_000, 3).arrays()
    first, second = (results(out) for _, out, _ in scripts(tmp_path, body))
    assert first == second
    np.testing.assert_allclose(first, [gradfit.fit(X, y, loss=loss).theta for loss in ("huber", "absolute")], rtol=1e-9)


@pytest.mark.parametrize("chosen", [None, "127.0.0.2:9911"])
def test_the_coordinator_listens_only_at_its_address_unless_told_another(monkeypatch, chosen):
    from gradfit.data import hosts

    seen = {}
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", chosen or "")
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **options: seen.update(options))
    hosts.connect("127.0.0.1:9911", 2, 0)
    assert seen["coordinator_bind_address"] == (chosen or "127.0.0.1:9911")
