"""Every back end against `vanilla`. Off their own hardware, `flash` and `splash` are interpreted, and `cudnn` runs
its padding and masks around XLA's attention."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from easylaunch_kernels import Scoring, attention, backends, flash, register_backend, ring, tiles
from easylaunch_kernels.backends import BACKENDS, Needs, choose
from easylaunch_kernels.target import Target, target

CASES = {
    **{f"length {length}": {"length": length, "segments": "packed"} for length in (1, 127, 129, 192)},
    "causal": {},
    "many blocks": {"length": 512, "segments": "long", "block_size": 128},
    "window and cap": {"window": 70, "soft_cap": 3.0, "scale": 0.5},
    "window": {"window": 70},
    "bidirectional": {"causal": False, "length": 131},
    "bidirectional, packed": {"causal": False, "segments": "packed"},
    "bidirectional window": {"causal": False, "window": 50},
    "ids that recur": {"segments": "recurring"},
    "one head for six, of 40": {"heads": (6, 1), "size": 40, "segments": "packed"},
    "heads of 256": {"heads": (2, 2), "size": 256, "length": 70},
    "heads of 512": {"heads": (2, 1), "size": 512, "length": 70},
}
QUICK = ("length 129", "window and cap", "bidirectional window", "one head for six, of 40")


def inputs(length=300, heads=(4, 2), size=32, segments=None, **options):
    chance = np.random.default_rng(length)
    arrays = [chance.normal(size=(2, length, count, size)).astype("f") for count in (*heads, *heads[::-1])]
    ids = {
        "packed": np.cumsum(chance.random((2, length)) < 0.02, 1),
        "long": np.cumsum(chance.random((2, length)) < 0.002, 1),
        "recurring": np.tile(np.repeat([5, 2, 5], 100), (2, 1)),
    }
    return [x.astype(jnp.bfloat16).astype("f") for x in arrays], options | {"segments": ids.get(segments)}


def around_the_ring(q, k, v, segments, **options):
    length, spec = q.shape[1], PartitionSpec(None, "ring")
    devices = next(count for count in (8, 4, 3, 2, 1) if length % count == 0 and count <= jax.device_count())
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:devices]), ("ring",))

    def stretch(q, k, v, segments):
        return attention(q, k, v, segments=segments, axis_name="ring", **options | {"block_size": 16})

    return jax.shard_map(stretch, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(q, k, v, segments)


@functools.cache
def results(case, backend, dtype, interpret=True):
    """The output, dq, dk and dv."""
    (q, k, v, cotangent), options = inputs(**CASES[case])
    function = functools.partial(
        around_the_ring if backend == "ring" else attention, backend=backend, interpret=interpret, **options
    )

    def both(q, k, v):
        out, back = jax.vjp(function, q, k, v)
        assert out.dtype == dtype
        return out, *back(cotangent.astype(dtype))

    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        return [np.asarray(x, np.float32) for x in jax.jit(both)(*(x.astype(dtype) for x in (q, k, v)))]


def combinations(names, every=False):
    """Masks are the same in every dtype, so a back end's second dtype gets only some of them."""
    for name, dtype, case in (
        (name, dtype, case) for name in names for dtype in ("float32", "bfloat16") for case in CASES
    ):
        if CASES[case].get("size", 0) > (BACKENDS[name].largest_head or math.inf):
            continue
        if dtype in BACKENDS[name].dtypes and ("soft_cap" not in CASES[case] or "soft_cap" in BACKENDS[name].features):
            reasons = [case in QUICK, dtype == BACKENDS[name].dtypes[0]]
            if every or any(reasons):
                yield pytest.param(name, dtype, case, marks=[] if all(reasons) else pytest.mark.slow)


def assert_matches_vanilla(found, case, dtype):
    exact = results(case, "vanilla", "float32")
    for ours, plain, expected in zip(found, results(case, "vanilla", dtype), exact, strict=True):
        if dtype == "float32":
            np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
        else:
            # 1e-5 is float32's rounding, for where vanilla is exact: one token's dq is zero.
            assert np.abs(ours - expected).max() <= 2 * np.abs(plain - expected).max() + 1e-5


@pytest.mark.parametrize(
    ("backend", "dtype", "case"), list(combinations(["sdpa", "blockwise", "flash", "cudnn", "splash", "ring"]))
)
def test_output_and_gradients_match_vanilla(backend, dtype, case):
    assert_matches_vanilla(results(case, backend, dtype), case, dtype)


@pytest.mark.accelerator
@pytest.mark.parametrize(
    ("backend", "dtype", "case"),
    list(
        combinations(
            [name for name, one in BACKENDS.items() if one.platform == jax.default_backend()] or ["blockwise"], True
        )
    ),
)
def test_the_real_kernels_match_vanilla(backend, dtype, case):
    assert jax.default_backend() != "cpu", "JAX finds no accelerator"
    if backend == "cudnn" and (
        objection := BACKENDS[backend].objection(Needs(target(), dtype, 1, CASES[case].get("size", 8)))
    ):
        pytest.skip(objection)
    assert_matches_vanilla(results(case, backend, dtype, interpret=False), case, dtype)


def test_vanilla_matches_attention_written_out_in_numpy():
    (q, k, v, _), _ = inputs(9, size=8)
    segments, expected = np.array([[0] * 4 + [1] * 5] * 2), np.zeros_like(q)
    for row, at, head in np.ndindex(2, 9, 4):
        seen = [key for key in range(max(at - 2, 0), at + 1) if segments[row, key] == segments[row, at]]
        weights = np.exp(2 * np.tanh(k[row, seen, head // 2] @ q[row, at, head] / 8**0.5 / 2))
        expected[row, at, head] = weights @ v[row, seen, head // 2] / weights.sum()
    found = attention(q, k, v, segments=segments, window=3, soft_cap=2.0, backend="vanilla")
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["blockwise", "flash"])
@pytest.mark.parametrize(
    "options", [{}, {"causal": False, "window": 32}, {"causal": False, "segments": np.arange(128)[None] // 64}]
)
def test_masked_blocks_are_never_read(backend, options):
    """Zero times NaN is NaN, so masking alone would not hide these values."""
    q, v = jnp.ones((1, 128, 1, 16)), jnp.ones((1, 128, 1, 16)).at[:, 96:].set(jnp.nan)
    out = attention(q, q, v, backend=backend, block_size=32, interpret=True, **options)
    np.testing.assert_allclose(out[:, :64], 1, atol=1e-5)


def test_flash_starts_with_the_longest_programs_and_masks_only_the_blocks_that_need_it():
    """A row is a held block, then the streamed ones: the first seen, the unmasked range, and the end."""
    segments, tiling = jnp.repeat(jnp.array([[0, 0, 1, 1]]), 32, 1), flash.Tiling(32, 16, 4, 2)
    by_queries, by_keys = (flash.schedule(segments, Scoring(1.0), tiling, keys)[0].tolist() for keys in (False, True))
    assert by_queries == [[1, 0, 0, 2, 4], [3, 4, 4, 6, 8], [0, 0, 0, 0, 2], [2, 4, 4, 4, 6]]
    assert by_keys == [[0, 0, 2, 4, 4], [2, 4, 6, 8, 8], [1, 2, 2, 2, 4], [3, 6, 6, 6, 8]]


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"causal": False, "window": 9}, {"causal": False}])
def test_a_block_is_wholly_visible_just_if_its_whole_mask_is(options):
    ids = np.cumsum(np.random.default_rng(0).random((8, 48)) < 0.06, 1) % 3
    scoring, index = Scoring(1.0, **options), np.arange(48)
    expected = np.asarray(scoring.mask(index, index, ids, ids)).reshape(8, 12, 4, 24, 2).all((2, 4))
    found = tiles.wholly_visible(tiles.cut(ids, 4), tiles.cut(ids, 2), scoring)
    assert expected.any() and (found.transpose(2, 0, 1) == expected).all()


def test_every_device_of_the_ring_has_the_same_causal_work():
    mesh, spec = jax.sharding.Mesh(np.array(jax.local_devices()), ("ring",)), PartitionSpec("ring")
    blocks = tiles.cut(jnp.zeros((1, 16 * 4), jnp.int32), 4)
    starts = jax.shard_map(functools.partial(ring.deal, axis="ring"), mesh=mesh, in_specs=spec, out_specs=spec)(
        blocks.starts
    )
    dealt = blocks._replace(starts=np.asarray(starts))
    work = np.asarray(tiles.visible(dealt, dealt, Scoring(1.0))).reshape(8, 2, 8, 2).sum((1, 3))
    assert (work == 2 + np.eye(8)).all()


H100, T4, TPU, CPU = (
    Target("gpu", "NVIDIA H100 80GB HBM3"),
    Target("gpu", "Tesla T4"),
    Target("tpu", "TPU v5"),
    Target("cpu", "cpu"),
)


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        (Needs(H100, "bfloat16", 4096, 128), "cudnn"),
        (Needs(H100, "bfloat16", 4096, 128, frozenset({"segments"})), "cudnn"),
        (Needs(Target("gpu", "NVIDIA A100-SXM4-80GB"), "bfloat16", 4096, 128, frozenset({"segments"})), "flash"),
        (Needs(H100, "bfloat16", 4096, 128, frozenset({"soft_cap"})), "flash"),
        (Needs(H100, "bfloat16", 131072, 128, frozenset({"segments"})), "flash"),
        (Needs(H100, "float32", 4096, 128), "flash"),
        (Needs(H100, "bfloat16", 4096, 512), "flash"),
        (Needs(H100, "bfloat16", 4096, 1024), "blockwise"),
        (Needs(T4, "float16", 4096, 128), "blockwise"),
        (Needs(TPU, "bfloat16", 4096, 128, frozenset({"segments"})), "splash"),
        (Needs(TPU, "bfloat16", 4096, 128, frozenset({"sequence"})), "ring"),
        (Needs(Target("gpu", "NVIDIA T1000", 7.5), "bfloat16", 4096, 128), "blockwise"),
        (Needs(Target("gpu", "NVIDIA RTX 2000 Ada Generation", 8.9), "bfloat16", 4096, 128), "cudnn"),
        (Needs(CPU, "float32", 4096, 64), "blockwise"),
    ],
)
def test_what_auto_chooses(needs, expected):
    assert choose("auto", needs)[0] == expected


def test_a_back_end_that_cannot_honour_a_call_refuses_and_lists_those_that_can(monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", dict(BACKENDS))
    register_backend("bare", None, ["segments"])
    (q, k, v, _), _ = inputs(4)
    for backend, fault in (
        ("bare", "lacks soft_cap"),
        ("sdpa", "lacks soft_cap"),
        ("flash", "needs a GPU"),
        ("flahs", "is unknown"),
    ):
        with pytest.raises(ValueError, match=f"'{backend}' {fault}. Use one of: vanilla, blockwise, ring$"):
            attention(q, k, v, soft_cap=2.0, backend=backend)
