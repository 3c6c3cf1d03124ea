"""The real programs, compiled for an H100 without one. Each is recorded on a few rows, and compiled for very many.

It needs JAX's CUDA plugin, and `GRADFIT_GPU_TARGET` must name a file with XLA's description of the card.
"""

import math
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from support import calls, problem

import gradfit
from gradfit import routes
from gradfit.data import compressed
from gradfit.support.jax_settings import own_settings

TARGET = os.environ.get("GRADFIT_GPU_TARGET")
pytestmark = [
    pytest.mark.h100,
    pytest.mark.skipif(not find_spec("jax_cuda12_plugin"), reason="JAX's CUDA plugin is not installed"),
    pytest.mark.skipif(not TARGET, reason="set GRADFIT_GPU_TARGET to XLA's description of an H100"),
]
FEW = 70_001  # rows; no other dimension has this size
NARROW, WIDE = (200_000_000, 16), (10_000_000, 512)
BLOCK_BYTES = 2**27


@cache
def card():
    from jax.experimental import topologies

    description = Path(TARGET).read_text(encoding="utf-8")
    topology = topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


class Plan(NamedTuple):
    name: str
    text: str
    scratch: int

    def computation(self, name):
        return re.search(rf"^%?{re.escape(name)} .*?^\}}", self.text, re.DOTALL | re.MULTILINE)[0]

    def loops(self):
        """The text of each body, and its number of turns; 0 if that isn't known."""
        found = re.findall(r' while\(.*body=%?([\w.-]+)(?:.*known_trip_count":\{"n":"(\d+))?', self.text)
        return [(self.computation(body), int(turns or 0)) for body, turns in found]


@pytest.fixture
def plans(monkeypatch):
    """Of the programs that see all the rows while `work(X, y)` runs."""
    monkeypatch.setattr("gradfit.data.rows.is_in_host_memory", lambda values: False)

    def compile_for_the_card(work, shape, dtype=np.float64, condition=3, few=FEW):
        def enlarged(values):
            if not hasattr(values, "shape"):
                return values
            sizes = [shape[0] if size == few else size for size in values.shape]
            return jax.ShapeDtypeStruct(sizes, values.dtype, sharding=card())

        with jax.enable_x64(True), calls() as made:
            work(*jax.device_put(tuple(map(dtype, problem(few, shape[1], condition)))))
        found = {}
        for call in made:
            sees_all = any(few in np.shape(leaf) for leaf in jax.tree.leaves(call.arguments))
            if sees_all and call.program not in found and call.name != "_sides":  # which only ever sees a block
                with own_settings():
                    ready = call.program.lower(*jax.tree.map(enlarged, call.arguments)).compile()
                name = call.static[0].__name__ if call.name == "_over_a_shard" else call.name
                found[call.program] = Plan(name, ready.as_text(), ready.memory_analysis().temp_size_in_bytes)
        assert found
        assert [
            plan.name for plan in found.values() if "callback" in re.findall(r'target="\S*?(callback)', plan.text)
        ] == []
        return list(found.values())

    return compile_for_the_card


def written_bytes(body):
    """By the kernels of one turn of a loop, in buffers as large as a quarter of a block."""
    kernels = re.findall(r"= (\(.*?\)|\S+) (?:fusion|custom-call|copy|dot|transpose)\(", body)
    shapes = re.findall(r"[fs](\d+)\[([\d,]+)\]", " ".join(kernels))
    sizes = [
        int(bits) // 8 * math.prod(map(int, sizes.split(","))) for bits, sizes in shapes if bits != "8" or "," in sizes
    ]
    return sum(size for size in sizes if size > BLOCK_BYTES / 4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shape", [NARROW, WIDE], ids=str)
def test_the_main_pass_writes_each_block_once_at_most(plans, shape, dtype):
    """With the read of X and the read of that copy, it moves three times the data."""
    (plan,) = [plan for plan in plans(gradfit.fit, shape, dtype, few=3_001) if plan.name == "_stacked_products"]
    ((body, turns),) = plan.loops()
    assert turns
    assert written_bytes(body) <= 1.07 * BLOCK_BYTES
    assert plan.scratch <= 3 * BLOCK_BYTES


PASSES = {
    "correlated": lambda X, y: gradfit.compress(X, y),
    "refined": gradfit.fit,
    "huber": lambda X, y: gradfit.fit(X, y, loss="huber"),
    "quantile": lambda X, y: gradfit.fit(X, y, loss=gradfit.quantile(0.9)),
    "robust errors": lambda X, y: gradfit.fit(X, y).summary(robust=True),
}


@pytest.mark.parametrize("job", PASSES)
def test_every_pass_works_in_a_few_blocks_and_none_takes_qr(plans, job, monkeypatch):
    monkeypatch.setattr(compressed, "compress_by_qr", None)
    for plan in plans(PASSES[job], NARROW, condition=1e4):
        if plan.name == "_doubled_sums":  # a GPU may round these, and doubled precision needs exact powers of two
            assert not re.search(r" (power|exponential|log)\(", plan.text)
        assert plan.scratch <= 16 * BLOCK_BYTES, plan.name
        assert all(turns for _, turns in plan.loops()), plan.name


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("targets", [1, 2])
def test_steps_on_the_rows_do_not_copy_them(plans, targets, dtype):
    def work(X, y):
        gradfit.fit(X, jax.numpy.tile(y[:, None], targets), learning_rate=0.1, tol=0, max_steps=2, compress=False)

    for plan in plans(work, NARROW, dtype):
        assert plan.scratch <= 4 * 8 * NARROW[0] * targets + 4 * BLOCK_BYTES, plan.name  # a few copies of y


@pytest.mark.parametrize("count", ["epochs", "batches"])
@pytest.mark.parametrize("size", [None, 32])
def test_no_batch_waits_for_the_host(plans, count, size):
    def work(X, y):
        model = gradfit.fit(X, y, method="sgd", learning_rate=0.01, batch_size=size, count=count, tol=0, max_steps=2)
        assert model.batch_size == size or model.batch_size > 10_000

    (plan,) = [plan for plan in plans(work, NARROW) if plan.name == "advance"]
    innermost = {turns for body, turns in plan.loops() if " while(" not in body and "conditional(" not in body}
    assert 64 in innermost  # of batches; the others that have no length only shuffle, once an epoch
    assert plan.scratch <= 2 * 8 * NARROW[0] + BLOCK_BYTES


@pytest.mark.parametrize("options", [{"method": "sgd"}, {"method": "lbfgs", "loss": "huber"}])
def test_no_float32_product_is_rounded_to_tf32(plans, options):
    found = plans(
        lambda X, y: gradfit.fit(X, y, dtype="float32", tol=0, max_steps=1, **options), (10**6, 16), np.float32
    )
    products = [line for plan in found for line in re.findall(r".*(?: dot\(|cublas).*", plan.text)]
    assert products
    assert [line for line in products if "= f32" in line and "highest" not in line.lower()] == []


def test_wide_rows_are_multiplied_as_bytes_by_the_matrix_units(plans, monkeypatch):
    monkeypatch.setattr(routes, "BYTE_COLUMNS", {"device": WIDE[1]})
    found = {plan.name: plan for plan in plans(gradfit.fit, WIDE, few=3_001)}
    assert max(plan.scratch for plan in found.values()) <= 4 * BLOCK_BYTES
    assert re.search(r"s32\[(\d+,)?514,514\].*(cublas|triton)", found["_on_a_device"].text)
