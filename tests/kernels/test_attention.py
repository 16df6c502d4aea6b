import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easylaunch_kernels import attention, backends
from easylaunch_kernels.blockwise import visible_blocks
from easylaunch_kernels.scores import Scoring


def inputs(length, heads=4, kv_heads=2, size=8):
    chance = np.random.default_rng(length)
    q, k, v, cotangent = (
        chance.normal(size=(2, length, h, size)).astype("f") for h in (heads, kv_heads, kv_heads, heads)
    )
    return q, k, v, cotangent, np.cumsum(chance.random((2, length)) < 0.02, 1)


def with_gradients(q, k, v, cotangent, **options):
    def both(q, k, v):
        out, back = jax.vjp(lambda *qkv: attention(*qkv, **options), q, k, v)
        return out, *back(cotangent.astype(out.dtype))

    return [np.asarray(x, np.float32) for x in jax.jit(both)(q, k, v)]


def test_vanilla_matches_attention_written_out_in_numpy():
    q, k, v, _, _ = inputs(9)
    segments, expected = np.array([[0] * 4 + [1] * 5] * 2), np.zeros_like(q)
    for row, at, head in np.ndindex(2, 9, 4):
        seen = [key for key in range(max(at - 2, 0), at + 1) if segments[row, key] == segments[row, at]]
        weights = np.exp(2 * np.tanh(k[row, seen, head // 2] @ q[row, at, head] / 8**0.5 / 2))
        expected[row, at, head] = weights @ v[row, seen, head // 2] / weights.sum()
    found = attention(q, k, v, segments=segments, window=3, soft_cap=2.0, backend="vanilla")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        *((length, {"segments": True}) for length in (1, 127, 129, 192)),
        (300, {}),
        (300, {"window": 70, "soft_cap": 3.0}),
        (300, {"causal": False, "segments": True}),
        (300, {"causal": False, "window": 50}),
    ],
)
def test_blockwise_matches_vanilla_in_output_and_gradients(length, options):
    *arrays, segments = inputs(length)
    options = options | ({"segments": segments} if "segments" in options else {})
    ours, plain = (with_gradients(*arrays, backend=backend, **options) for backend in ("blockwise", "vanilla"))
    for found, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_segment_ids_need_not_ascend():
    *arrays, _ = inputs(300)
    segments = np.tile(np.repeat([5, 2, 5], 100), (2, 1))
    ours, plain = (with_gradients(*arrays, backend=name, segments=segments) for name in ("blockwise", "vanilla"))
    for found, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_blocks_that_are_masked_whole_are_skipped():
    segments = jnp.repeat(jnp.array([0, 0, 1, 1]), 8).reshape(4, 1, 8)
    assert visible_blocks(segments, Scoring(1.0)).tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    assert visible_blocks(0 * segments, Scoring(1.0, window=9))[3].tolist() == [0, 0, 1, 1]


def test_a_back_end_that_lacks_a_feature_refuses(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "bare", backends.Backend(None, frozenset()))
    with pytest.raises(ValueError, match="'bare' lacks window. Use one of: vanilla, blockwise"):
        attention(*inputs(4)[:3], window=2, backend="bare")
