"""All around cuDNN's call for packed rows. Only a GPU can run the call itself."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as private

from easylaunch_kernels import Scoring, Tuning, attention, cudnn_calls, cudnn_packed
from easylaunch_kernels.cudnn_packed import documents, documents_per_row

LENGTH = 32
DOCUMENTS_PER_ROW = documents_per_row(LENGTH)
PLACES = np.arange(LENGTH)
EXACT = {
    "one document in each row, with one id": np.zeros((2, LENGTH)),
    "several": [PLACES // 5, PLACES // 11 + 3],
    "documents of one token at both ends": [np.clip(PLACES, 0, 1) + (PLACES == LENGTH - 1), PLACES * 0],
    "padding, as the next id": [np.minimum(PLACES // 3 + 1, 4), PLACES * 0 + 1],
    "padding, as id 0": [np.where(PLACES < 9, PLACES // 3 + 1, 0), PLACES * 0],
    "as many as there is room for": [PLACES // 4] * 2,
    "one row takes another's room": [np.minimum(PLACES, 2 * DOCUMENTS_PER_ROW - 2), PLACES * 0],
}
INEXACT = {
    "one too many": [np.minimum(PLACES, 2 * DOCUMENTS_PER_ROW - 1), PLACES * 0],
    "an id that recurs": [PLACES * 0, PLACES // 12 % 2],
}


def ids_from(offsets, shape):
    return jnp.searchsorted(offsets, jnp.arange(np.prod(shape)), side="right").reshape(shape)


@pytest.mark.parametrize("name", EXACT)
def test_the_offsets_give_the_segments_mask(name):
    segments = np.int32(EXACT[name])
    offsets, are_exact = documents(segments)
    assert are_exact and offsets[0] == 0 and offsets[-1] == segments.size and (np.diff(offsets) >= 0).all()
    ids, row = np.ravel(ids_from(offsets, segments.shape)), np.repeat([0, 1], LENGTH)
    together = (segments.reshape(-1, 1) == segments.reshape(-1)) & (row[:, None] == row)
    assert ((ids[:, None] == ids) == together).all()


@pytest.mark.parametrize("name", INEXACT)
def test_what_offsets_cannot_say_is_noticed(name):
    assert not documents(np.int32(INEXACT[name])).are_exact


def test_both_paths_give_vanillas_results(monkeypatch):
    """cuDNN's stand-in knows only the offsets."""

    def plain(q, k, v, offsets):
        return attention(q, k, v, segments=ids_from(offsets, q.shape[:2]), backend="vanilla")

    def forward(q, k, v, offsets, scoring):
        return plain(q, k, v, offsets), jnp.full((len(offsets) - 1, q.shape[2], q.shape[1]), jnp.nan)

    def backward(q, k, v, offsets, out, statistics, d_out, scoring):
        return jax.vjp(lambda *qkv: plain(*qkv, offsets), q, k, v)[1](d_out)

    monkeypatch.setattr(cudnn_calls, "forward", forward)
    monkeypatch.setattr(cudnn_calls, "backward", backward)
    arrays = [np.random.default_rng(seed).normal(size=(2, LENGTH, heads, 16)) for seed, heads in enumerate((2, 1, 1))]

    def results(attend):
        def both_passes(qkv, segments):
            out, back = jax.vjp(lambda *qkv: attend(*qkv, segments), *qkv)
            return out, back(jnp.cos(out))

        return jax.jit(both_passes)

    ours = results(lambda *x: cudnn_packed.packed_attention(*x, Scoring(0.25), Tuning(interpret=True)))
    theirs = results(lambda q, k, v, segments: attention(q, k, v, segments=segments, backend="vanilla"))
    for segments in map(np.int32, (EXACT | INEXACT).values()):
        found, expected = (jax.tree.leaves(one(arrays, segments)) for one in (ours, theirs))
        for one, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-4, rtol=0)


def test_the_operands_are_those_that_jax_would_make():
    q = jnp.zeros((2, LENGTH, 4, 8), jnp.bfloat16)
    lengths = np.full((2, DOCUMENTS_PER_ROW), -1, np.int32)
    starts = np.full((2, DOCUMENTS_PER_ROW + 1), -1, np.int32)
    lengths[0, :2], starts[0, :2], lengths[1, 0], starts[1, 0] = (5, LENGTH - 5), (0, 5), LENGTH, 0
    expected = private._fix_seqlen_offsets(lengths, lengths, starts, starts, q, q)
    offsets = documents(np.int32([PLACES >= 5, PLACES * 0])).offsets
    for found, theirs in zip(cudnn_calls._operands(q, q, q, offsets)[4:8], expected, strict=True):
        np.testing.assert_array_equal(found, theirs)
    # Keys of half as many heads lie half as far apart.
    np.testing.assert_array_equal(cudnn_calls._operands(q, q[:, :, :2], q[:, :, :2], offsets)[7], expected[3] // 2)


def test_the_private_calls_lower_as_jaxs_own_function_does():
    """It fails when a release of JAX changes their signature or its meaning."""
    q, k = (jax.ShapeDtypeStruct((2, LENGTH, heads, 8), jnp.bfloat16) for heads in (4, 2))
    lengths, starts = (jnp.zeros((2, DOCUMENTS_PER_ROW + more), jnp.int32) for more in (0, 1))

    def ours(q, k, v):
        offsets, scoring = jnp.zeros(2 * DOCUMENTS_PER_ROW + 1, jnp.int32), Scoring(0.5, window=7)
        return cudnn_calls.backward(q, k, v, offsets, *cudnn_calls.forward(q, k, v, offsets, scoring), q, scoring)

    def theirs(q, k, v):
        places = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": starts, "kv_offsets": starts}
        options = {"scale": 0.5, "mask_type": private.MaskType.PADDING_CAUSAL, "sliding_window_length": 7, "seed": 0}
        return jax.vjp(lambda *qkv: private.dot_product_attention(*qkv, **places, **options), q, k, v)[1](q)

    def calls(function):
        text = jax.jit(function).trace(q, k, k).lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r'(__cudnn\$\w+)"?\(.*?\) (.*)', text)

    answers = {
        "check_cudnn_version": mock.Mock(return_value=92900),
        "check_compute_capability": mock.Mock(return_value=True),
        # Left to the partitioner, the calls would not be in the text yet.
        "_dot_product_attention_fwd_p_wrapper": mock.Mock(bind=private._dot_product_attention_fwd_p_wrapper.impl),
        "_dot_product_attention_bwd_p_wrapper": mock.Mock(bind=private._dot_product_attention_bwd_p_wrapper.impl),
    }
    with mock.patch.multiple(private, **answers):
        expected = calls(theirs)
    assert [name for name, _ in expected] == ["__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"]
    assert calls(ours) == expected
