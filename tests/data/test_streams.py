import collections
import functools
import gzip
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import datasets
import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import easylaunch
import tiny
from easylaunch import Context
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.data.files import readers
from easylaunch.data.iterable import merged
from easylaunch.data.streaming.buffers import CompressedTokens
from easylaunch.io import storage


def loader(batch_size=4, **data):
    config = tiny.config(data={"streaming": True, "packing": False, **data}, train={"batch_size": batch_size})
    return Loader(config.data.create(Context(config, tiny.QUIET)).train, BatchSizes(batch_size), 0)


def texts(rows, start, steps, own=None):
    """The trained bytes of each row."""
    batches = [rows.batch((start + step) * rows.sizes.at(0), own)[0] for step in range(steps)]
    pairs = [pair for batch in batches for pair in zip(batch["targets"], batch["mask"], strict=True)]
    return [bytes(ids[mask & (ids < 256)].tolist()).decode(errors="ignore") for ids, mask in pairs]


def write(form, numbers, name="rows"):
    rows, path = [{"text": str(number)} for number in numbers], f"{name}.{form}"
    if form == "parquet":
        datasets.Dataset.from_list(rows).to_parquet(path, batch_size=16)
    elif form == "csv":
        Path(path).write_text("text\n" + "".join(f"{row['text']}\n" for row in rows))
    else:
        lines = json.dumps(rows) if form == "json" else "\ufeff" + "".join(json.dumps(row) + "\r\n\n" for row in rows)
        Path(path).write_bytes(gzip.compress(lines.encode()) if form.endswith("gz") else lines.encode())
    return path


def shards(count=8, each=25):
    Path("shards").mkdir()
    for number in range(count):
        write("jsonl", range(number * each, (number + 1) * each), f"shards/{number}")
    return "shards"


@pytest.mark.parametrize("form", ["jsonl", "json.gz", "json", "csv", "parquet", "dataset", "iterable"])
def test_each_epoch_has_every_row_once_and_any_stop_resumes_in_the_same_order(form):
    whole = datasets.Dataset.from_list([{"text": str(number)} for number in range(200)])
    path = {"dataset": whole, "iterable": whole.to_iterable_dataset(2)}.get(form) or write(form, range(200))
    unbroken = texts(loader(path=path, shuffle_buffer=50), 0, 110)
    assert sorted(map(int, unbroken[:200])) == sorted(map(int, unbroken[200:400])) == list(range(200))
    assert unbroken[:200] != unbroken[200:400] and list(map(int, unbroken[:50])) != sorted(map(int, unbroken[:50]))
    for stop in (5, 25, 38, 50, 77):
        first, second = loader(path=path, shuffle_buffer=50), loader(path=path, shuffle_buffer=50)
        texts(first, 0, stop + 1)
        second.seek(json.loads(json.dumps(first.iterator_state())))
        assert texts(second, stop, 20) == unbroken[4 * stop : 4 * stop + 80]


def test_hosts_read_only_their_cursors_and_any_number_of_them_resumes():
    path = shards(16)
    unbroken = np.reshape(texts(loader(8, path=path, shuffle_buffer=40), 0, 60), (60, 8))
    hosts = [loader(8, path=path, shuffle_buffer=40) for _ in range(2)]
    for host, own in zip(hosts, np.arange(8).reshape(2, 4), strict=True):
        assert texts(host, 0, 31, own) == list(unbroken[:31, own].flat)
    assert [[key for key, at in host.iterator_state().items() if at[0]] for host in hosts] == [["0", "1"], ["2", "3"]]
    alone = loader(8, path=path, shuffle_buffer=40)
    alone.seek(merged(host.iterator_state() for host in hosts))
    assert texts(alone, 30, 30) == list(unbroken[30:].flat)
    assert sorted(map(int, unbroken[:50].flat)) == list(range(400))


def test_a_resume_reads_only_its_buffer_and_the_next(monkeypatch):
    first, second = (loader(path=write("jsonl", range(20_000)), shuffle_buffer=50) for _ in range(2))
    texts(first, 0, 4001)
    parsed, parse = [], readers.json_lines
    monkeypatch.setattr(readers, "json_lines", lambda text, name, line: parsed.append(line) or parse(text, name, line))
    first.rows.workers.shutdown()
    parsed.clear()
    second.seek(first.iterator_state())
    assert {int(text) // 50 for text in texts(second, 4000, 1)} == {320}
    assert min(parsed) == 32_000 and max(parsed) <= 32_200


def test_plain_text_is_streamed_whole_in_pieces():
    text = "".join(f"wörd{number} of the text\r\n" for number in range(2000)) + "語" * 3000
    Path("long.txt").write_bytes(text.encode())
    rows = loader(1, path="long.txt", seq_len=100_000, shuffle_buffer=100)
    assert texts(rows, 0, 1) == [text.replace("\r\n", "\n")]
    first, second = (loader(path="long.txt", seq_len=512, shuffle_buffer=2) for _ in range(2))
    unbroken = texts(first, 0, 16)
    second.seek(first.iterator_state())
    assert texts(second, 15, 1) == unbroken[60:] and first.iterator_state()["0"][3] > 20_000


class Flaky(MemoryFileSystem):
    protocol, failures = "flaky", 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def cat_file(self, *arguments, **options):
        Flaky.failures -= 1
        if Flaky.failures >= 0:
            raise ConnectionResetError("reset by the peer")
        return super().cat_file(*arguments, **options)


def test_a_request_that_fails_is_made_again_until_that_is_hopeless(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(storage, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(storage, "_BLOCK", 64)
    Flaky().pipe("/rows.json.gz", Path(write("json.gz", range(200))).read_bytes())
    for failures in (3, 4):
        rows = loader(path="flaky://rows.json.gz", shuffle_buffer=50)
        Flaky.failures = failures
        if failures == 3:
            assert texts(rows, 0, 50) == texts(loader(path="rows.json.gz", shuffle_buffer=50), 0, 50)
            rows.rows.workers.shutdown()
    with pytest.raises(easylaunch.StorageError, match="out of reach.*reset by the peer"):
        texts(rows, 0, 1)


def test_a_hub_data_set_is_streamed_from_its_files_at_one_commit(monkeypatch):
    commit, asked = "a" * 40, []
    for split, numbers in (("train", range(40)), ("validation", range(40, 45))):
        MemoryFileSystem().pipe(f"/c4@{commit}/{split}.json.gz", Path(write("json.gz", numbers)).read_bytes())

    def builder(name, subset, revision):
        asked.append((name, subset, revision))
        files = {split: [f"memory://c4@{commit}/{split}.json.gz"] for split in ("train", "validation")}
        return SimpleNamespace(name="json", config=SimpleNamespace(data_files=files))

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    shape = {"data": {"tokenizer": "bytes", "seq_len": 16}, "train": {"steps": 2, "batch_size": 4}}
    config = easylaunch.load_config("c4", tiny.TINY, run_dir="run", **shape)
    config = easylaunch.replace(config, data=easylaunch.replace(config.data, path="allenai/c4"))
    assert easylaunch.train(config).metrics["eval/tokens"] == 15
    assert asked[0] == ("allenai/c4", "en", None)
    asked.clear()
    easylaunch.resume("run", train={"steps": 3})
    assert set(asked) == {("allenai/c4", "en", commit)}


def test_a_stopped_stream_goes_on_bit_for_bit_and_refuses_other_content():
    sections = {"data": {"path": shards(), "streaming": True, "shuffle_buffer": 10}, "train": {"steps": 12}}
    whole = tiny.train("whole", **sections)
    tiny.train(**sections, hooks={"stop": tiny.signal_at(7)})
    Path("shards").rename("moved")
    tiny.assert_same_bits(
        easylaunch.resume("run", data={"path": "moved"}, hooks="none").state.weights, whole.state.weights
    )
    assert tiny.curve(key="train/epoch") == tiny.curve("whole", "train/epoch")
    write("jsonl", range(1, 26), "moved/0")
    with pytest.raises(easylaunch.RunError, match="data.path: the content is not"):
        easylaunch.resume("run", train={"steps": 13})


def test_each_evaluation_of_a_stream_has_the_same_rows():
    data = {
        "path": write("jsonl", range(40)),
        "eval_path": write("csv", range(20)),
        "streaming": True,
        "packing": False,
    }
    tiny.train(data=data, optimizer={"lr": 0}, eval={"every": 2, "max_batches": 2})
    assert len(set(tiny.curve(key="eval/loss").values())) == 1
    assert len(set(tokens := tiny.curve(key="eval/tokens").values())) == 1 and len(tokens) == 3
    assert 8 * 2 <= min(tokens) <= 8 * 3  # Eight rows of one or two digits and EOS.


@pytest.mark.parametrize("kind", ["stream", "mix"])
def test_rows_that_are_held_out_are_never_trained(kind):
    source = {"path": write("jsonl", range(20)), "packing": False}
    data = {**source, "streaming": True} if kind == "stream" else {"type": "mix", "sources": {"only": source}}
    config = tiny.config(data=data | {"eval_fraction": 0.2})
    made = config.data.create(Context(config, tiny.QUIET))
    held, trained = (
        texts(Loader(*made.eval_sources.values(), BatchSizes(4), 0), 0, 1),
        texts(Loader(made.train, BatchSizes(4), 0), 0, 12),
    )
    assert len(set(held)) == 4 and collections.Counter(trained) == {str(n): 3 for n in range(20) if str(n) not in held}


@pytest.mark.slow
def test_dpo_on_a_stream_keeps_the_start_as_its_reference():
    pairs = [{"prompt": f"{number}?", "chosen": "yes", "rejected": "no"} for number in range(30)]
    data = {"path": tiny.jsonl("pairs.jsonl", pairs), "streaming": True, "packing": True, "eval_fraction": 0.1}
    tiny.train("whole", data=data)
    tiny.train(data=data, hooks={"stop": tiny.signal_at(3)})
    tiny.train(data=data)
    assert tiny.curve() == tiny.curve("whole") and tiny.curve()[1] == pytest.approx(np.log(2), abs=1e-6)
    assert tiny.curve()[6] < 0.68


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.streaming --train.epochs 1", "cannot end a stream.*Set train.steps"),
        ("--data.cursors 2", "data.cursors is for a stream"),
        ("--data.streaming --data.cursors 3", "does not divide train.batch_size 4"),
        ("--data.streaming --data.cursors 2", "more than the 1 files"),
        ("--data.streaming --data.path empty.jsonl", "nothing to learn from in empty.jsonl"),
        ("--data.streaming --data.path bad.jsonl", "bad.jsonl, line 31: not valid JSON"),
        ("--data.streaming --data.type chat", "text.txt is plain text, not rows"),
    ],
)
def test_mistakes_exit_2_and_leave_no_run(flags, message, cli):
    Path("empty.jsonl").write_text("\n")
    Path("bad.jsonl").write_text('{"text": "fine"}\n' * 30 + "{oops\n")
    status, _, err = cli("train", "--config", tiny.TINY, "--run-dir", "run", *flags.split())
    assert status == 2 and not Path("run").exists()
    assert re.search(message, err), err


def test_a_run_that_faulty_rows_have_ended_goes_on_without_them(cli):
    lines = [json.dumps({"text": str(number)}) for number in range(60)]
    lines[40:42] = ['{"text": null}', "{oops"]
    Path("rows.jsonl").write_text("\n".join(lines))
    flags = "--data.path rows.jsonl --data.streaming --data.shuffle_buffer 8 --data.no-packing --checkpoint.every 4"
    status, _, err = cli("train", "--config", tiny.TINY, "--run-dir", "run", "--train.steps", 14, *flags.split())
    assert status == 2 and "rows.jsonl, line 42" in err and "data.skip_faulty_rows" in err
    status, _, err = cli("resume", "run", "--data.skip_faulty_rows")
    assert status == 0 and "Resuming from step 8" in err and "Faulty row number 1 is left out" in err
    found = texts(loader(2, path="rows.jsonl", shuffle_buffer=8, skip_faulty_rows=True), 0, 29)
    assert sorted(map(int, found)) == [*range(40), *range(42, 60)]


def test_files_of_one_document_have_their_share_held_out():
    config = tiny.config(data={"path": shards(50, 1), "streaming": True, "packing": False, "eval_fraction": 0.1})
    assert len(config.data.create(Context(config, tiny.QUIET)).eval) in (4, 5, 6)


def test_a_folder_of_splits_is_refused_at_a_url_too():
    MemoryFileSystem().pipe({"/splits/dataset_dict.json": b"{}", "/splits/test/a.jsonl": b'"text"'})
    with pytest.raises(easylaunch.DataError, match="holds several splits"):
        loader(path="memory://splits")


def test_a_server_that_is_out_of_order_is_not_taken_to_lack_the_file(monkeypatch):
    monkeypatch.setattr(storage, "PAUSES", (0,))

    def answer(status):
        raise FileNotFoundError from type("ClientResponseError", (Exception,), {"status": status})()

    for status, error in ((503, easylaunch.StorageError), (403, easylaunch.UsageError), (404, FileNotFoundError)):
        with pytest.raises(error):
            storage.retried("http://127.0.0.1/a", functools.partial(answer, status))


def test_compressed_tokens_give_back_every_slice():
    words = np.random.default_rng(0).integers(0, 2**32, 5000, dtype=np.uint32)
    tokens = CompressedTokens()
    for part in np.split(words, [1, 1, 2048, 4500]):
        tokens.extend(part)
    for start, stop in itertools.combinations_with_replacement([0, 1, 2047, 2048, 2049, 4096, 4999, 5000], 2):
        np.testing.assert_array_equal(tokens[start:stop], words[start:stop])
    assert (len(tokens), tokens[2048], tokens[4999]) == (5000, words[2048], words[4999])
