"""Against each recurrence as its paper writes it, one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easylaunch_kernels import selective_scan, wkv_scan


def mamba_inputs(length, channels=6, size=3):
    draw = np.random.default_rng(0).normal
    x, dt, b, c = (draw(size=(2, length, width)) for width in (channels, channels, size, size))
    return x, np.exp(dt - 3), -np.exp(2 * draw(size=(channels, size)) - 2), b, c


def mamba_loop(x, dt, a, b, c, starts):
    def step(h, token):
        x, dt, b, c, start = token
        h = jnp.exp(dt[..., None] * a) * h * ~start[:, None, None] + (dt * x)[..., None] * b[:, None]
        return h, jnp.einsum("rcn,rn->rc", h, c)

    tokens = [one.swapaxes(0, 1) for one in (x, dt, b, c, starts)]
    return jax.lax.scan(step, jnp.zeros((len(x), *a.shape)), tokens)[1].swapaxes(0, 1)


def rwkv_inputs(length, channels=6, size=None):
    """Some keys are past 88, whose power float32 cannot hold."""
    draw = np.random.default_rng(0).normal
    k, v = draw(size=(2, 2, length, channels))
    return k * np.resize([1, 3, 40], channels), v, -np.exp(2 * draw(size=channels) - 2), draw(size=channels)


def rwkv_loop(k, v, decay, bonus, starts):
    def step(sums, token):
        k, v, start = token
        sums, own = sums * ~start[:, None], jnp.exp(k) * jnp.stack([v, jnp.ones_like(v)])
        total, weight = sums + jnp.exp(bonus) * own
        return jnp.exp(decay) * sums + own, total / weight

    tokens = [one.swapaxes(0, 1) for one in (k, v, starts)]
    return jax.lax.scan(step, jnp.zeros((2, *k[:, 0].shape)), tokens)[1].swapaxes(0, 1)


each_scan = pytest.mark.parametrize(
    ("scan", "inputs", "loop"), [(selective_scan, mamba_inputs, mamba_loop), (wkv_scan, rwkv_inputs, rwkv_loop)]
)


def with_gradients(function, arrays):
    def run(*arrays):
        out, pull = jax.vjp(function, *arrays)
        return out, *pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return [np.asarray(one, float) for one in jax.jit(run)(*arrays)]


@each_scan
@pytest.mark.parametrize(("associative", "length"), [(False, 4096), (True, 4096), (False, 67)])
def test_a_scan_and_its_gradients_equal_a_loop_in_float64(scan, inputs, loop, associative, length):
    arrays, starts = [one.astype(np.float32) for one in inputs(length)], np.zeros((2, length), bool)
    starts[1, [1, 33, 34, 64, length - 1]] = True
    with jax.enable_x64():
        expected = with_gradients(lambda *x: loop(*x, starts), [one.astype(float) for one in arrays])
    found = with_gradients(lambda *x: scan(*x, starts=starts, associative=associative)[0], arrays)
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(ours - theirs).max() < 1e-4 * np.abs(theirs).max()


@each_scan
def test_bfloat16_costs_only_the_rounding_of_the_result(scan, inputs, loop):
    arrays = [one.astype(jnp.bfloat16) for one in inputs(4096)]
    with jax.enable_x64():
        expected = np.asarray(loop(*(one.astype(float) for one in arrays), np.zeros((2, 4096), bool)))
    np.testing.assert_allclose(np.asarray(jax.jit(scan)(*arrays)[0], float), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("associative", [False, True])
def test_the_backward_pass_holds_no_state_for_each_token(associative):
    def loss(*arrays):
        return selective_scan(*arrays, associative=associative)[0].sum()

    def scratch(length):
        arrays = [one.astype(np.float32) for one in mamba_inputs(length, 64, 64)]
        return jax.jit(jax.grad(loss, range(5))).lower(*arrays).compile().memory_analysis().temp_size_in_bytes

    state = 2 * 64 * 64 * 4
    assert (scratch(4096) - scratch(2048)) / 2048 < state / 4
