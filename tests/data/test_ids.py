"""Files of token ids, each written by its format's own rules, against the same documents as JSON Lines."""

import gzip
import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest

import easylaunch
import tiny
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.data.files.locations import DataFile
from easylaunch.data.ids import shards
from easylaunch.errors import AccessRefused
from easylaunch.io.storage import Remote

EOS = 258
CHANCE = np.random.default_rng(0)
DOCUMENTS = [[*CHANCE.integers(0, 256, CHANCE.integers(1, 40)).tolist(), EOS] for _ in range(60)]


def flat(documents, dtype):
    return np.concatenate(documents).astype(dtype)


def nanogpt(name, documents, dtype="<u2"):
    flat(documents, dtype).tofile(f"{name}.bin")
    return f"{name}.bin"


def llm_c(name, documents, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, sum(map(len, documents))
    Path(f"{name}.bin").write_bytes(header.tobytes() + flat(documents, dtype).tobytes())
    return f"{name}.bin"


def megatron(name, documents, code=4, dtype="<i4"):
    """Each document is two sequences, as with --split-sentences."""
    lengths = np.array([size for one in documents for size in (len(one) // 2, len(one) - len(one) // 2)], "<i4")
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    firsts = np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    header = (
        b"MMIDIDX\0\0" + struct.pack("<Q", 1) + struct.pack("<B", code) + struct.pack("<QQ", len(lengths), len(firsts))
    )
    Path(f"{name}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    return nanogpt(name, documents, dtype)


def numpy(name, documents, dtype="<i8"):
    np.save(f"{name}.npy", flat(documents, dtype))
    return f"{name}.npy"


WRITERS = pytest.mark.parametrize("write", [nanogpt, llm_c, megatron, numpy])


def as_lines(documents):
    return tiny.jsonl("rows.jsonl", [{"input_ids": one} for one in documents])


def made(path, vocab_size=None, **data):
    config = tiny.config(data={"path": path, **data}, model={"vocab_size": vocab_size})
    return config.data.create(easylaunch.Context(config, tiny.QUIET))


def assert_same_rows(ours, theirs):
    assert len(ours) == len(theirs)
    np.testing.assert_equal(*(rows.take(np.arange(len(rows))) for rows in (ours, theirs)))


def first_batches(data, count=12):
    loader = Loader(data.train, BatchSizes(4), 0)
    found = [loader.batch(4 * step)[0] for step in range(count)]
    data.close()
    return found


@WRITERS
def test_each_format_gives_the_losses_of_the_same_ids_as_json_lines(write):
    tiny.train("ids", data={"path": write("train", DOCUMENTS), "eval_path": write("val", DOCUMENTS)})
    tiny.train("lines", data={"path": as_lines(DOCUMENTS), "eval_path": "rows.jsonl"})
    for key in ("train/loss", "eval/loss", "eval/bits_per_byte"):
        assert tiny.curve("ids", key) == tiny.curve("lines", key) != {}


@WRITERS
@pytest.mark.parametrize("packing", [True, False])
def test_a_folder_of_shards_gives_the_same_rows_and_leaves_out_its_validation_split(write, packing):
    Path("corpus").mkdir()
    for name, documents in {"train_0": DOCUMENTS[:25], "train_1": DOCUMENTS[25:], "val_0": DOCUMENTS[:3]}.items():
        write(f"corpus/{name}", documents)
    Path("corpus/meta.pkl").write_bytes(b"\x80\x04")
    assert_same_rows(made("corpus", packing=packing).train, made(as_lines(DOCUMENTS), packing=packing).train)


@WRITERS
def test_a_remote_stream_gives_the_batches_of_streamed_json_lines(write, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_IDS", 100)
    write("train", DOCUMENTS)
    for file in Path().glob("train.*"):
        fsspec.filesystem("memory").pipe(f"/{write.__name__}/{file}", file.read_bytes())
    url = f"memory://{write.__name__}/{write('train', DOCUMENTS)}"
    streams = (made(path, streaming=True, shuffle_buffer=9) for path in (url, as_lines(DOCUMENTS)))
    np.testing.assert_equal(*map(first_batches, streams))


def test_one_file_streams_as_several_shards_and_resumes(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_IDS", 150)
    data = {"path": nanogpt("train", DOCUMENTS), "streaming": True, "shuffle_buffer": 6}
    assert made(**data).notes["cursors"] == 2
    tiny.train("run", data=data, checkpoint={"every": 3})
    easylaunch.resume("run@3")
    tiny.assert_same_bits(tiny.stored("run", 6), tiny.stored("run", "6.rewound"))


def test_other_ways_to_part_documents():
    without_eos = [one[:-1] for one in DOCUMENTS]
    assert_same_rows(made(megatron("a", without_eos, 8, "<u2")).train, made(as_lines(without_eos)).train)
    with_bos = [[128000, *one] for one in without_eos]
    expected = made(as_lines(with_bos), 128256).train
    assert_same_rows(made(llm_c("b", with_bos, 20240801, 7, "<u4"), 128256).train, expected)
    assert_same_rows(made(nanogpt("c", with_bos, "<u4"), 128256, ids_dtype="uint32", bos_id=128000).train, expected)
    whole = [flat(DOCUMENTS, int).tolist()]
    assert_same_rows(made(nanogpt("d", DOCUMENTS), eos_id=None).train, made(as_lines(whole)).train)
    np.save("e.npy", table := np.arange(60, dtype=">u2").reshape(6, 10))
    assert_same_rows(made("e.npy").train, made(as_lines(table.tolist())).train)


def test_the_held_out_share_begins_with_a_document():
    data = made(nanogpt("a", DOCUMENTS), eval_fraction=0.2)
    ends = np.cumsum(list(map(len, DOCUMENTS)))
    cut = np.searchsorted(ends, ends[-1] - round(0.2 * ends[-1])) + 1
    assert_same_rows(data.train, made(as_lines(DOCUMENTS[:cut])).train)
    assert_same_rows(data.eval, made(as_lines(DOCUMENTS[cut:])).train)


def cut_short(name, count=2):
    Path(name).write_bytes(Path(name).read_bytes()[:-count])
    return name


def written(name, content):
    Path(name).write_bytes(content)
    return name


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: made(nanogpt("a", DOCUMENTS, "<u4")), "look wider than 16 bits. Set data.ids_dtype"),
        (lambda: made(nanogpt("a", DOCUMENTS, "<i8")), "look wider than 16 bits"),
        (lambda: made(nanogpt("a", DOCUMENTS), 128256, eos_id=EOS), "vocabulary is too large for 16-bit ids"),
        (lambda: made(nanogpt("a", [[65, 300, 66, 67]])), "a.bin, id 2: 300 is outside the vocabulary of 264"),
        (lambda: made(numpy("a", [[65, -100, 66]])), "id 2: -100 is outside"),
        (lambda: made(nanogpt("a", DOCUMENTS), 50304), "does not say where its documents end"),
        (lambda: made(cut_short(nanogpt("a", DOCUMENTS), 1)), "no whole number of uint16"),
        (lambda: made(cut_short(llm_c("a", DOCUMENTS))), "ids that its header names"),
        (lambda: made(cut_short(numpy("a", DOCUMENTS))), "ids that its header names"),
        (lambda: made(cut_short(megatron("a", DOCUMENTS), 4)), "a.idx lists .* ids, but its .bin has"),
        (lambda: made(megatron("a", DOCUMENTS, 7, "<f4")), "dtype code 7"),
        (lambda: made(megatron("a", DOCUMENTS) and "a.idx"), "Name the .bin beside it"),
        (lambda: made(numpy("a", DOCUMENTS, "<f4")), "holds float32"),
        (lambda: made(numpy("a", DOCUMENTS), ids_dtype="uint16"), "says that it holds int64"),
        (lambda: made(written("a.bin.gz", gzip.compress(flat(DOCUMENTS, "<u2").tobytes()))), "Unpack it"),
        (lambda: made(written("a.bin", b"version https://git-lfs.github.com/spec/v1")), "Git LFS"),
        (lambda: made([nanogpt("a", DOCUMENTS), "text.txt"]), "Make each a source of a mix"),
        (lambda: made(nanogpt("a", DOCUMENTS), type="chat"), "Set data.type to text"),
        (lambda: made(nanogpt("a", DOCUMENTS), max_rows=3), "data.max_rows needs rows"),
    ],
)
def test_a_file_in_doubt_is_refused(make, message):
    with pytest.raises(easylaunch.DataError, match=message):
        make()


def test_an_id_past_the_vocabulary_that_no_sample_has_is_refused_when_it_is_read():
    ids = np.full(4_000_000, 65, "<u2")
    ids[1_200_000] = 999
    ids.tofile("a.bin")
    rows = made("a.bin").train
    with pytest.raises(easylaunch.DataError, match="id 1,200,001: 999 is outside"):
        rows.take(np.array([1_200_000 // 16]))


def test_text_in_a_bin_file_stays_text_and_a_changed_corpus_does_not_resume(cli):
    assert tiny.documents(written("notes.bin", b"plain words")) == ["plain words"]
    tiny.train(data={"path": nanogpt("a", DOCUMENTS)})
    assert f"documents           {len(DOCUMENTS)}\n" in cli("data", "prepare", "--data.path", "a.bin")[1]
    nanogpt("a", DOCUMENTS[::-1])
    with pytest.raises(easylaunch.RunError, match=r"data\.path: the content is not what"):
        easylaunch.resume("run", train={"steps": 9})


def test_a_separator_is_refused_for_a_file_that_lists_its_documents():
    np.save("rows.npy", np.ones((4, 20), np.uint16))
    with pytest.raises(easylaunch.DataError, match=r"Remove data\.eos_id and data\.bos_id, or flatten"):
        made("rows.npy", eos_id=EOS)


def test_a_web_server_may_refuse_the_index_that_it_lacks(monkeypatch):
    def refuse(self):
        raise AccessRefused(self.url)

    monkeypatch.setattr(Remote, "about", refuse)
    assert DataFile("https://example.invalid/train.bin", None, 10).sibling(".idx") is None
