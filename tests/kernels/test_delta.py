"""Against the gated delta rule as its paper writes it, one token at a time and in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easylaunch_kernels import gated_delta_rule
from easylaunch_kernels.delta import sizes_for

ON_CPU, ON_ACCELERATOR = sizes_for("cpu"), sizes_for("gpu")


def inputs(length, key_size=6, value_size=5, alike=0.0):
    """The heads' memories last from one token to thousands. `alike` pulls all keys toward one direction."""
    draw = np.random.default_rng(0).normal
    q, k = draw(size=(2, 2, length, 2, key_size))
    k = k + alike
    log_decay = -np.exp(draw(size=(2, length, 4)) + np.array([-9, -5, -2, 2]))
    beta = 1 / (1 + np.exp(-2 * draw(size=(2, length, 4)) - alike))
    arrays = q, k / np.linalg.norm(k, axis=-1, keepdims=True), draw(size=(2, length, 4, value_size)), log_decay, beta
    return [one.astype(np.float32) for one in arrays]


def loop(q, k, v, log_decay, beta, starts):
    def step(state, token):
        q, k, v, log_decay, beta, start = token
        state = jnp.exp(log_decay)[..., None, None] * state * ~start[:, None, None, None]
        write = beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, state))
        state += k[..., None] * write[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", q, state)

    tokens = [one.swapaxes(0, 1) for one in (q.repeat(2, 2), k.repeat(2, 2), v, log_decay, beta, starts)]
    return jax.lax.scan(step, jnp.zeros((len(v), 4, k.shape[3], v.shape[3])), tokens)[1].swapaxes(0, 1)


def with_gradients(function, arrays):
    def run(*arrays):
        out, pull = jax.vjp(function, *arrays)
        return out, *pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return [np.asarray(one, float) for one in jax.jit(run)(*arrays)]


def errors(arrays, starts, sizes):
    """Of the output and of each gradient: the largest error over the largest value, and the ratio of their norms."""
    with jax.enable_x64():
        expected = with_gradients(lambda *x: loop(*x, starts), [one.astype(float) for one in arrays])
    found = with_gradients(lambda *x: gated_delta_rule(*x, starts=starts, sizes=sizes)[0], arrays)
    pairs = [(ours - theirs, theirs) for ours, theirs in zip(found, expected, strict=True)]
    return np.array([[np.abs(a).max() / np.abs(b).max(), np.linalg.norm(a) / np.linalg.norm(b)] for a, b in pairs]).T


@pytest.mark.parametrize(
    ("length", "sizes", "alike"),
    [(4096, ON_CPU, 0), (4096, ON_ACCELERATOR, 0), pytest.param(1100, ON_ACCELERATOR, 30, marks=pytest.mark.slow)],
)
def test_it_and_its_gradients_equal_the_loop(length, sizes, alike):
    starts = np.zeros((2, length), bool)
    starts[1, [1, 31, 32, 33, 64, 1024, length - 1]] = True
    assert errors(inputs(length, alike=alike), starts, sizes)[0].max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("alike", [0, 3])
def test_bfloat16_stays_near_its_own_rounding_over_4096_tokens(alike):
    q, k, v, log_decay, beta = inputs(4096, 32, 32, alike)
    arrays = [*(one.astype(jnp.bfloat16) for one in (q, k, v)), log_decay, beta]
    assert errors(arrays, np.zeros((2, 4096), bool), ON_ACCELERATOR)[1].max() < 4 * 2**-8


def test_a_document_does_not_depend_on_the_one_before_even_by_rounding():
    arrays, starts = inputs(90), np.tile(np.arange(90) == 41, (2, 1))
    changed = [np.concatenate([one[:, :41][::-1], one[:, 41:]], 1) for one in arrays]
    run = jax.jit(lambda *x: gated_delta_rule(*x, starts=starts)[0][:, 41:])
    np.testing.assert_array_equal(run(*arrays), run(*changed))


def test_the_state_carries_over_calls_and_padding_leaves_it():
    arrays, run = inputs(50), jax.jit(gated_delta_rule)
    whole, last = run(*arrays)
    _, state = run(*arrays, mask=np.tile(np.arange(50) < 49, (2, 1)))
    out, state = run(*(one[:, 49:] for one in arrays), state=state)
    np.testing.assert_allclose(out, whole[:, 49:], atol=1e-5)
    np.testing.assert_allclose(state, last, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [ON_CPU, ON_ACCELERATOR])
def test_the_backward_pass_holds_no_state_for_each_token(sizes):
    def scratch(length):
        gradient = jax.grad(lambda *x: gated_delta_rule(*x, sizes=sizes)[0].sum(), range(5))
        return jax.jit(gradient).lower(*inputs(length, 128, 128)).compile().memory_analysis().temp_size_in_bytes

    state = 2 * 4 * 128 * 128 * 4
    assert (scratch(4096) - scratch(2048)) / 2048 < state / 8
