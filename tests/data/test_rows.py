import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from easylaunch import Context, DataError, load_config
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.data.order import rows_at
from easylaunch.reporting.log import Log


def data_of(**data):
    config = load_config(data=data)
    return config.data.create(Context(config, Log("none")))


def everything(rows):
    return rows.take(np.arange(len(rows)))


@settings(max_examples=40)
@given(st.lists(st.integers(2, 30), min_size=1, max_size=8), st.integers(1, 12), st.booleans())
def test_every_token_but_a_documents_first_is_a_target_once_within_its_own_segment(lengths, seq_len, packing):
    numbers = iter(range(264))
    documents = [[next(numbers) for _ in range(length)] for length in lengths]
    path = tiny.jsonl("rows.jsonl", [{"input_ids": ids} for ids in documents])
    batch = everything(data_of(path=path, seq_len=seq_len, packing=packing).train)
    mask = batch["mask"]
    assert ("segments" in batch) == packing
    batch.setdefault("segments", np.zeros_like(mask))
    assert batch["targets"][mask].tolist() == [one for ids in documents for one in ids[1:]]
    assert (batch["inputs"][mask] + 1 == batch["targets"][mask]).all()
    firsts = [ids[0] for ids in documents]
    for inputs, segments, positions, trained in zip(
        *(batch[key] for key in ("inputs", "segments", "positions", "mask")), strict=True
    ):
        for at in np.flatnonzero(trained):
            seen = inputs[: at + 1][segments[: at + 1] == segments[at]]
            assert positions[at] == len(seen) - 1
            assert seen[0] == max(inputs[0], *(first for first in firsts if first <= inputs[at]))


@pytest.mark.parametrize("packing", [True, False])
def test_a_long_text_is_split_and_its_last_bytes_and_its_end_are_trained(packing):
    texts = ["\0" + "s" * 9, "l" * 997 + "end"]
    batch = everything(
        data_of(path=tiny.jsonl("a.jsonl", [{"text": text} for text in texts]), seq_len=64, packing=packing).train
    )
    assert batch["targets"][batch["mask"]].tolist() == [*texts[0].encode(), 258, *texts[1].encode(), 258]
    assert len(batch["mask"]) == (16 if packing else 17)


def test_labels_and_attention_masks_choose_the_trained_tokens():
    row = {"input_ids": [5, 0, 7, 8, 0], "labels": [5, 0, -100, 8, -100], "attention_mask": [1, 1, 1, 1, 0]}
    batch = everything(data_of(path=tiny.jsonl("a.jsonl", [row]), seq_len=8).train)
    assert batch["targets"][batch["mask"]].tolist() == [0, 8]


def test_held_out_rows_are_the_last_and_are_never_trained():
    data = data_of(
        path=tiny.jsonl("a.jsonl", [{"text": chr(65 + row) * 5} for row in range(20)]), eval_fraction=0.2, seq_len=8
    )
    trained, held = (
        {one for one in everything(rows)["targets"].flat if 0 < one < 256} for rows in (data.train, data.eval)
    )
    assert (trained, held) == (set(range(65, 81)), set(range(81, 85)))
    data = data_of(type="synthetic", rows=20, eval_fraction=0.2)
    trained, held = ({row.tobytes() for row in everything(rows)["inputs"]} for rows in (data.train, data.eval))
    assert (len(trained), len(held), trained & held) == (16, 4, set())


def test_plain_text_is_held_out_by_its_tokens():
    Path("a.txt").write_text("a" * 89 + "b" * 9)
    data = data_of(path="a.txt", eval_fraction=0.1, seq_len=8)
    trained, held = (batch["targets"][batch["mask"]].tolist() for batch in map(everything, (data.train, data.eval)))
    assert (trained, held) == ([97] * 89, [98] * 9 + [258])


@pytest.mark.parametrize("count", [1, 2, 17, 5000])
def test_each_epoch_is_a_new_shuffle_of_every_row(count):
    epochs = rows_at(0, 3 * count, count, 0).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    if count == 5000:
        others = (np.arange(count), epochs[1], rows_at(0, count, count, 1), np.roll(epochs[0], 1))
        assert all(abs(np.corrcoef(epochs[0], other)[0, 1]) < 0.05 for other in others)


def test_the_order_of_3_billion_rows_needs_no_table():
    rows = rows_at(2_999_999_000, 3_000_001_000, 3 * 10**9, 0)
    assert len(set(rows)) == 2000 and rows.min() >= 0 and 2**31 < rows.max() < 3 * 10**9


def test_the_order_is_fixed_for_good():
    """A stored run would go on with other batches if this changed."""
    assert rows_at(0, 12, 6, 7).tolist() == [2, 5, 0, 1, 4, 3, 3, 0, 2, 1, 5, 4]


def test_batches_are_slices_of_one_order():
    rows = data_of(path="text.txt", seq_len=16).train
    halves = [Loader(rows, BatchSizes(4), 3).batch(cursor)[0]["inputs"] for cursor in (200, 204)]
    assert np.array_equal(Loader(rows, BatchSizes(8), 3).batch(200)[0]["inputs"], np.concatenate(halves))


def test_the_cache_follows_the_content_and_the_tokenizer(cli):
    def caches(**data):
        data_of(cache_dir="cache", **{"path": "text.txt", **data})
        return {folder: folder.stat().st_mtime_ns for folder in Path("cache/tokens").iterdir()}

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: data_of(cache_dir="cache", path="text.txt"), range(4)))
    first = caches()
    assert len(first) == 1 and caches(path=shutil.copy("text.txt", "copy.txt"), seq_len=7) == first
    assert data_of(path="text.txt", cache_dir="cache", seq_len=7).train.take(np.arange(1))["inputs"].shape == (1, 7)
    cli("data", "tokenizer", "bpe", "--data.path", "text.txt", "--vocab-size", 270)
    assert len(caches(tokenizer="bpe")) == 2
    Path("text.txt").write_text("other")
    assert len(caches()) == 3


def test_a_damaged_cache_is_built_again():
    expected = everything(data_of(path="text.txt", cache_dir="cache").train)["inputs"].copy()
    next(Path("cache").rglob("tokens.bin")).write_bytes(b"1234")
    assert np.array_equal(everything(data_of(path="text.txt", cache_dir="cache").train)["inputs"], expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 264, 3]}, "row 1: input_ids has an id outside the vocabulary of 264"),
        ({"labels": [2, 3, -100]}, "row 1: each label must be its own token's id"),
        ({"input_ids": [1, 2]}, "row 1: every row must be a dict of arrays with the shapes of row 0"),
    ],
)
def test_a_users_own_rows_are_checked_like_a_files(row, message):
    good = {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}
    with pytest.raises(DataError, match=message):
        tiny.train(data=tiny.Component(lambda _: [good, good | row]))
    assert not Path("run").exists()
