"""A CPU widens the FP8 operands, so it gives the numbers of a GPU, but for the order of the sums."""

from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch_kernels.fp8 import fp8_project

chance = np.random.default_rng(0)
X, WEIGHT = chance.normal(size=(3, 7, 24)).astype("f"), 0.02 * chance.normal(size=(40, 24)).astype("f")
D_OUT = 1e-6 * chance.normal(size=(3, 7, 40)).astype("f")


def rounded(x, dtype):
    scale = 2 ** np.ceil(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(dtype).max)))
    return (x / scale).astype(dtype).astype(np.float64) * scale


@jax.jit
def three_products(x, weight, d_out):
    out, back = jax.vjp(fp8_project, x, weight)
    return out, *back(d_out)


def test_all_three_products_are_of_the_rounded_operands():
    x, weight = (rounded(one, ml_dtypes.float8_e4m3fn) for one in (X, WEIGHT))
    d_out = rounded(D_OUT, ml_dtypes.float8_e5m2)
    expected = x @ weight.T, d_out @ weight, np.einsum("bto,bti->oi", d_out, x)
    for found, exact in zip(three_products(X, WEIGHT, D_OUT), expected, strict=True):
        np.testing.assert_allclose(found, exact, rtol=0, atol=1e-6 * np.abs(exact).max())
    assert np.abs(expected[0] - X @ WEIGHT.T).max() > 1e-3


def test_a_row_rounds_the_same_beside_larger_ones():
    row = np.where(np.abs(X[:1]) < 0.01, 0.5, X[:1])  # Smaller numbers would underflow.
    beside = fp8_project(jnp.concatenate([row, 5 * X[1:]]), WEIGHT)[:1]
    np.testing.assert_allclose(fp8_project(row, WEIGHT), beside, rtol=0, atol=1e-7)


def test_zeros_stay_zeros_and_an_overflow_still_shows():
    assert not any(np.any(result) for result in three_products(0 * X, WEIGHT, 0 * D_OUT))
    for fault in (np.inf, np.nan):
        assert not np.isfinite(three_products(X, WEIGHT, np.where(X[..., :1] > 1, fault, D_OUT))[2]).any()


def first_step(name, matmul="fp8", **sections):
    model = {"hidden_size": 32, "num_attention_heads": 4, "initializer_range": 0.3, "matmul": matmul}
    train = {"steps": 1, "batch_size": 8} | sections.pop("train", {})
    metrics = tiny.train(name, model=model | sections.pop("model", {}), train=train, **sections).metrics
    return np.array([metrics["train/loss"], metrics["train/grad_norm"]])


@pytest.mark.parametrize(("rank", "mesh"), [(0, {"data": 2, "tensor": 2}), (2, {"sequence": 2})])
@pytest.mark.slow
@pytest.mark.sampled(2)
def test_a_step_is_near_float32s_and_nearer_still_on_another_mesh(rank, mesh, devices):
    """A sum in another order now and then tips a number to the next FP8 value, which shows for that seed alone."""
    lora, seeds = {"rank": rank}, range(5)
    plain = first_step("plain", "default", lora=lora)
    alone = np.array([first_step(f"alone-{seed}", lora=lora, seed=seed) for seed in seeds])
    devices(8)
    layout = {"mesh": mesh, "model": {"remat": "selective"}, "train": {"micro_batch_size": 1}}
    spread = np.array([first_step(f"spread-{seed}", lora=lora, seed=seed, **layout) for seed in seeds])
    assert alone[0] == pytest.approx(plain, rel=0.05) and alone[0] != pytest.approx(plain, rel=1e-3)
    assert np.median(np.abs(spread / alone - 1), axis=0).max() < 1e-4


@pytest.mark.slow
def test_generation_uses_the_weights_as_they_are():
    tiny.train(model={"matmul": "fp8"})
    options = {"max_tokens": 4, "temperature": 0, "logprobs": 1}
    run, exported = (
        easylaunch.load(one).generate("alpha", **options) for one in ("run", easylaunch.export("run", "x"))
    )
    assert run.ids == exported.ids and run.logprobs == pytest.approx(exported.logprobs, abs=1e-5)


@pytest.mark.parametrize("target", ["a100", "v5p-8"])
def test_hardware_without_fp8_is_refused(target, cli):
    status, _, err = cli("plan", "--config", tiny.TINY, "--model.matmul", "fp8", "--target", target)
    assert status == 2 and "compute capability 8.9" in err and not Path("runs").exists()


@pytest.mark.accelerator
def test_a_gpus_fp8_products_are_those_of_a_cpu():
    arrays = [
        x.astype(jnp.bfloat16) for x in (np.tile(X, (16, 1, 4)), np.tile(WEIGHT, (4, 4)), np.tile(D_OUT, (16, 1, 4)))
    ]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = three_products(*(x.astype("f") for x in arrays))
    for found, exact in zip(three_products(*arrays), expected, strict=True):
        np.testing.assert_allclose(np.asarray(found, "f"), exact, rtol=0, atol=2**-7 * np.abs(exact).max())
