"""The grouped matmul, against a loop over the groups in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easylaunch_kernels import grouped, grouped_matmul, grouped_plain, grouped_trials
from easylaunch_kernels.fp8 import fp8_project
from easylaunch_kernels.group_tiles import tile_size, tiles_of
from easylaunch_kernels.target import target
from easylaunch_kernels.trials import WrongResult

SIZES = {"uneven": [40, 0, 3, 1, 26], "one group": [0, 0, 70, 0, 0], "rows left": [5, 30, 0, 2, 0], "none": [0] * 5}


def both_passes(**options):
    def run(x, weights, d_out, sizes):
        out, back = jax.vjp(lambda x, weights: grouped_matmul(x, weights, sizes, **options), x, weights)
        return out, *back(d_out)

    return jax.jit(run)


def arrays(rows=70, inputs=37, outputs=66, groups=5):
    chance = np.random.default_rng(0)
    return [chance.normal(size=one).astype("f") for one in ((rows, inputs), (groups, outputs, inputs), (rows, outputs))]


def assert_matches_a_loop(run, x, weights, d_out, every_sizes):
    for sizes in map(np.array, every_sizes):
        expected = [np.zeros_like(one) for one in (d_out, x, weights)]
        for row, group in enumerate(np.repeat(range(5), sizes)):
            expected[0][row], expected[1][row] = weights[group] @ x[row], d_out[row] @ weights[group]
            expected[2][group] += np.outer(d_out[row], x[row])
        for ours, theirs in zip(run(x, weights, d_out, sizes), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("backend", grouped.BACKENDS)
def test_both_passes_match_a_loop_for_any_sizes(backend):
    assert_matches_a_loop(both_passes(backend=backend, interpret=True), *arrays(), SIZES.values())


def test_tiles_of_several_heights_match_a_loop():
    assert grouped_plain._heights(330, 5, 64 * 66) == [16, 32, 48, 64, 80, 96]
    x, weights, d_out = (one / 4 for one in arrays(rows=330, inputs=64))
    every_sizes = [1, 17, 48, 49, 80], [0, 96, 97, 0, 137], [0, 0, 330, 0, 0], [0] * 5
    assert_matches_a_loop(both_passes(backend="plain"), x, weights, d_out, every_sizes)


@pytest.mark.parametrize("backend", ["plain", pytest.param("pallas", marks=pytest.mark.slow)])
def test_fp8_rounds_as_a_dense_layer_does(backend):
    x, weights, d_out = arrays(groups=1)
    out, back = jax.vjp(fp8_project, x, weights[0])
    found = both_passes(backend=backend, interpret=True, in_fp8=True)(x, weights, d_out, np.array([70]))
    for ours, theirs in zip(found, (out, *back(d_out)), strict=True):
        np.testing.assert_allclose(np.squeeze(ours), theirs, atol=2e-5)
    assert np.abs(out - x @ weights[0].T).max() > 0.1


def test_an_empty_groups_matrix_is_never_read():
    x, weights, _ = arrays(rows=2)
    weights[[0, 2, 4]] = np.nan
    out = grouped_matmul(x, weights, np.array([0, 1, 0, 1, 0]))
    np.testing.assert_allclose(out, [weights[1] @ x[0], weights[3] @ x[1]], atol=2e-5)


def test_the_flops_that_run_grow_by_under_30_percent_from_8_groups_to_64(monkeypatch):
    done, dot = [], grouped_plain._dot

    def counted(left, right, axes, call):
        out = dot(left, right, axes, call)
        jax.debug.callback(lambda: done.append(2 * out.size * left.shape[axes[0]]))
        return out

    monkeypatch.setattr(grouped_plain, "_dot", counted)
    rows, flops, on_gpu = 8192, {}, {}
    for groups in (8, 64):
        sizes = np.bincount(np.random.default_rng(0).integers(groups, size=rows))
        jax.block_until_ready(both_passes()(*arrays(rows, 64, 64, groups), sizes))
        jax.effects_barrier()
        flops[groups] = sum(done)
        done.clear()
        tile = tile_size(rows, groups, 32, 128)
        on_gpu[groups] = int(tiles_of(jnp.array(sizes), rows, tile).used) * tile
    assert 3 * 2 * rows * 64 * 64 <= flops[8] and flops[64] < 1.3 * flops[8] and on_gpu[64] < 1.3 * on_gpu[8]


def test_a_back_end_that_does_not_suit_is_refused():
    x, weights, _ = arrays()
    with pytest.raises(ValueError, match=r"'native' needs a TPU.*Use one of: plain"):
        grouped_matmul(x, weights, np.zeros(5, int), backend="native")
    with pytest.raises(ValueError, match="the shapes must be"):
        grouped_matmul(x, weights, np.zeros(4, int))


def test_the_check_passes_a_right_kernel_and_names_a_wrong_result(monkeypatch):
    grouped_trials.verify("plain", 8, 12, "bfloat16")
    right = grouped_plain.weight_gradient
    monkeypatch.setattr(grouped_plain, "weight_gradient", lambda *given: right(*given).at[1].add(1))
    with pytest.raises(WrongResult, match="d_weights is off by 1"):
        grouped_trials.verify("plain", 8, 12, "float32")


@pytest.mark.accelerator
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_this_devices_back_ends_pass_their_check(dtype):
    for backend in grouped.candidates(target()):
        grouped_trials.verify(backend, 2048, 768, dtype)
        grouped_trials.verify(backend, 2880, 100, dtype)
