"""The choice of route, at the thresholds that ship."""

import pytest

from gradfit.data.source import Shape
from gradfit.options import Options
from gradfit.routes import routes
from gradfit.solve.running import in_the_loop

FACTORS = ["cholesky", "qr"]
PLAIN_SGD = {"learning_rate": 0.1, "batch_size": 1, "tol": 0}


@pytest.mark.parametrize(
    ("shape", "options", "forms"),
    [
        (Shape("dense", 1_000, 32), {"l2": 1}, FACTORS),
        (Shape("dense", 1_000, 33), {}, FACTORS),
        (Shape("dense", 1_000, 32), {"history": True}, FACTORS),
        (Shape("dense", 4_000, 64), PLAIN_SGD, FACTORS),
        (Shape("dense", 4_000, 65), PLAIN_SGD, ["rows alone", *FACTORS]),
        (Shape("dense", 4_000, 65), PLAIN_SGD | {"tol": 1e-3}, FACTORS),
        (Shape("dense", 4_000, 65), PLAIN_SGD | {"method": "momentum"}, FACTORS),
        (Shape("dense", 10**6, 199), {}, FACTORS),
        (Shape("dense", 2_000, 200), {}, ["float32 cholesky", *FACTORS]),
        (Shape("dense", 1_999, 200), {}, FACTORS),
        (Shape("dense", 100_000, 1_000), {}, ["float32 cholesky", *FACTORS]),
        (Shape("dense", 40_000, 5_000), {}, ["matrix-free", *FACTORS]),
        (Shape("dense", 40, 40), {}, ["qr"]),
        (Shape("dense", 1_000, 20_000), {}, ["qr"]),
        (Shape("dense", 1_000, 20_000), {"l2": 1}, ["matrix-free"]),
        (Shape("dense", 10**6, 10_001), {}, ["matrix-free"]),
        (Shape("dense", 10**6, 499), {"method": "cg"}, FACTORS),
        (Shape("dense", 10**6, 500), {"method": "cg"}, ["matrix-free", *FACTORS]),
        (Shape("dense", 10**6, 500), {"method": "gd"}, FACTORS),
        (Shape("dense", 40_000, 5_000), {"method": "qr"}, ["qr"]),
        (Shape("dense", 40_000, 5_000), {"loss": "huber"}, FACTORS),
        (Shape("sparse", 12_500, 400, 10**5), {}, ["float32 cholesky", *FACTORS]),
        (Shape("sparse", 12_501, 400, 10**5), {}, ["matrix-free", "float32 cholesky", *FACTORS]),
        (Shape("sparse", 500_000, 50_000, 5 * 10**6), {}, ["matrix-free"]),
        (Shape("compressed", 10**9, 10), {}, ["compressed"]),
    ],
)
def test_the_cheapest_route_comes_first(shape, options, forms):
    assert [route.form for route in routes(shape, Options.of(options)) if route.solver is in_the_loop] == forms


@pytest.mark.parametrize(
    "options", [{"method": "gd"}, {"learning_rate": 0.1}, {"tol": 0}, {"stop": "cost_change"}, {"loss": "huber"}]
)
def test_only_the_default_is_refined(options):
    shape = Shape("dense", 100, 3)
    assert all(route.refines for route in routes(shape, Options()))
    assert not any(route.refines for route in routes(shape, Options.of(options)))


def test_a_huber_fit_forms_its_hessian_only_on_a_moderate_number_of_columns():
    options = Options.of({"loss": "huber"})
    assert [routes(Shape("dense", 100, n), options)[0].name for n in (50, 100_000)] == ["newton", "whitened lbfgs"]


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        (Shape("dense", 1_800, 600), {"l2": 1}, True),
        (Shape("dense", 1_799, 600), {}, False),
        (Shape("dense", 10**5, 599), {}, False),
        (Shape("dense", 10**5, 600, multiplies_bytes=False), {}, False),
        (Shape("dense", 10**5, 600), {"l1": 1}, False),
        (Shape("dense", 10**5, 600), {"method": "cg"}, False),
        (Shape("sparse", 10**5, 600), {}, False),
        (Shape("device", 10**5, 2_047), {}, False),
        (Shape("device", 10**5, 2_048), {}, True),
    ],
)
def test_the_default_tries_bytes_first_on_wide_dense_rows(shape, options, expected):
    assert (routes(shape, Options.of(options))[0].form == "bytes") == expected


def test_batches_suit_the_device_and_refuse_more_rows_than_they_can_number():
    options = Options.of({"method": "sgd"})
    samplers = [routes(Shape(kind, 10**6, 5, length=10**6), options)[0].batches.sampler for kind in ("dense", "device")]
    assert [sampler.extent(10**6).batch_size for sampler in samplers] == [256, 16_384]
    with pytest.raises(ValueError, match="rows at most"):
        routes(Shape("device", 2**31, 1, length=2**31), options)


def test_on_very_many_columns_steps_with_no_factor_come_before_bytes():
    first, second, *_ = routes(Shape("dense", 45_000, 4_096), Options())
    assert (first.form, second.form, second.refines) == ("matrix-free", "bytes", True)
