import os
import shutil
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import easylaunch
import tiny
from easylaunch.context import Context
from easylaunch.data.batch_sizes import BatchSizes
from easylaunch.data.batches import Loader
from easylaunch.data.images.pictures import Picture, picture
from easylaunch.data.rows import as_data
from pictures import MODELS, data_url, encoded, noise, saved, turns

IMAGE = 259


def context_for(path, kind="vision_language", **data):
    path = tiny.jsonl("data/rows.jsonl", path) if isinstance(path, list) else path
    own = {"path": path} if path else {}
    if path and kind != "image":
        own |= {"type": "chat", "packing": False}
    return Context(
        easylaunch.load_config(model={"type": kind, **MODELS.get(kind, {})}, data=own | data, train={"batch_size": 2}),
        tiny.QUIET,
    )


def rows_of(*arguments, **data):
    context = context_for(*arguments, **data)
    return as_data(context.config.data.create(context)).train


def batch_of(*arguments, **data):
    rows = rows_of(*arguments, **data)
    return rows.take(np.arange(len(rows)))


def small(seed):
    return np.asarray(noise(seed).resize((8, 6), Image.LANCZOS).resize((8, 8), Image.LANCZOS))


@pytest.fixture(autouse=True)
def files(workplace):
    saved(3, "data")


def test_every_way_to_give_images_gives_the_same_row():
    import datasets

    expected = batch_of([{"messages": turns("0.png", "1.png", answer="A")}])
    assert (expected["pixels"][0] == [small(0), small(1)]).all() and (expected["inputs"] == IMAGE).sum() == 8
    urls = [{"type": "image_url", "image_url": {"url": data_url(noise(seed))}} for seed in (0, 1)]
    asked = {"role": "user", "content": [*urls, {"type": "text", "text": "What?"}]}
    names, plain = ["0.png", os.path.abspath("data/1.png")], {"prompt": "What?", "completion": "A"}
    table = datasets.Dataset.from_list([plain | {"images": [noise(0), noise(1)]}])
    table.to_parquet("data/rows.parquet")
    Path("data/rows.csv").write_text('prompt,completion,images\nWhat?,A,"[""0.png"", ""1.png""]"\n')
    for source in [
        [{"prompt": [asked], "completion": "A"}],
        [{"messages": turns(None, None, answer="A"), "images": names}],
        [
            {
                "conversations": [{"from": "human", "value": "<image><image>What?"}, {"from": "gpt", "value": "A"}],
                "image": names,
            }
        ],
        table,
        "data/rows.parquet",
        "data/rows.csv",
    ]:
        tiny.assert_same_bits(batch_of(source, chat_template="plain"), expected)


@pytest.mark.parametrize("streaming", [False, True])
def test_packed_rows_keep_each_image_with_its_tokens_and_train_on_none_of_those(streaming):
    rows = [
        {"messages": turns(*[f"{n}.png"] * n, question="", answer=f"{n} <image>") + turns("0.png")} for n in range(3)
    ]
    found = rows_of(rows, packing=True, seq_len=200, streaming=streaming)
    batch = found.take(np.arange(1))
    order = [one - ord("0") for one in batch["targets"][batch["mask"]] if chr(one).isdigit()]
    assert sorted(order) == [0, 1, 2] and (batch["inputs"] == IMAGE).sum() == 12
    assert (batch["pixels"][0, :3] == [small(n) for n in order for _ in range(n)]).all()
    assert bytes(one for one in batch["targets"][batch["mask"]] if one < 256).count(b"<image>") == 3
    everything = batch_of(rows, train_on="all")
    assert IMAGE not in everything["targets"][everything["mask"]]
    getattr(found, "close", int)()


def test_a_row_that_would_lose_part_of_an_image_is_dropped():
    rows = [{"messages": turns(*images, question="Q" * 20, answer="A")} for images in (["0.png"], [])]
    assert len(rows_of(rows, seq_len=38, truncation="keep_end")) == 1
    with pytest.raises(easylaunch.DataError, match="part of an image. Raise that, or lower model.longest_edge"):
        rows_of(rows[:1], seq_len=38, truncation="keep_end")


def test_a_mix_may_have_text_beside_images():
    sources = {
        "a": {"path": "text.txt"},
        "b": {"path": tiny.jsonl("data/b.jsonl", [{"messages": turns("2.png", answer="A")}])},
    }
    batch = rows_of(None, sources=sources, seq_len=64).take(np.arange(2))
    assert (batch["pixels"][batch["from/b"]] == small(2)).all() and not batch["pixels"][batch["from/a"]].any()


def test_rotation_greyscale_and_transparency():
    def pixels(image, **options):
        return np.asarray(picture(encoded(image, **options), "", None).decoded())

    exif, image = Image.Exif(), noise()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    assert (pixels(image, exif=exif) == np.rot90(image, -1)).all()
    for format in ("JPEG", "PNG", "TIFF", "WEBP"):
        turned = picture(encoded(image, format, exif=exif), "", None)
        assert turned.checked().size == turned.measured().size == turned.decoded().size == (9, 12)
    assert picture(image.convert("HSV"), "", None).decoded().size == (12, 9)
    assert (pixels(Image.new("L", (1, 1), 77)) == 77).all() and (
        pixels(Image.new("I;16", (1, 1), 77 * 257)) == 77
    ).all()
    assert pixels(Image.new("RGBA", (1, 1), (255, 0, 0, 51))).tolist() == [[[255, 204, 204]]]
    assert (pixels(Image.new("P", (1, 1)), transparency=0) == 255).all() and (
        pixels(Image.new("LA", (1, 1))) == 255
    ).all()


def claiming(side):
    content = encoded(noise())
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["vision_language", "image"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read: No such file"),
        (b"<html>", "is no image of a known format"),
        (encoded(noise(), "EPS"), "is no image of a known format"),
        (encoded(noise(0, 99, 99), "JPEG")[:2000], "is damaged"),
        (encoded(Image.new("F", (1, 1)), "TIFF"), "has 32-bit values"),
        (claiming(9000), "has more than 64,000,000 pixels"),
        (claiming(90000), "has more than 64,000,000 pixels"),
    ],
    ids=range(7),
)
def test_a_bad_image_names_its_file_and_row(kind, content, message):
    if content:
        Path("data/bad.png").write_bytes(content)
    with pytest.raises(easylaunch.DataError, match=f"data/rows.jsonl, line 2: the image data/bad.png {message}"):
        rows_of([{"prompt": "Q", "completion": "A", "image": name} for name in ("0.png", "bad.png")], kind)


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"messages": turns(None, answer="A")}, "vision_language", "places for 1 images, and the row lists 0"),
        ({"prompt": "<image>", "answer": "A", "images": ["0.png"] * 2}, "vision_language", "and the row lists 2"),
        ({"messages": turns("https://example.invalid/a.png", answer="A")}, "vision_language", "is not fetched"),
        ({"messages": turns("data:image/png;base64,!", answer="A")}, "vision_language", "data URL is not valid"),
        ({"messages": turns("0.png", answer=turns("1.png")[0]["content"])}, "vision_language", "cannot write"),
        ({"messages": turns("0.png", answer="A")}, "transformer", "the model reads only text"),
        ({"picture": "0.png"}, "image", "no image to learn; the row has picture"),
    ],
)
def test_a_faulty_row_is_named(row, kind, message):
    with pytest.raises(easylaunch.DataError, match=f"line 1: .*{message}"):
        rows_of([row], kind)


@pytest.mark.parametrize("kind", ["vision_language", "image"])
def test_data_is_identified_by_its_images_wherever_they_lie(kind):
    def identity(path):
        context = context_for(path, kind)
        return context.config.data.identify(context)

    first = identity([{"prompt": "Q", "completion": "A", "image": "0.png"}])
    shutil.copytree("data", "copy")
    noise(5).save("data/0.png")
    assert identity("copy/rows.jsonl") == first != identity("data/rows.jsonl")


def test_the_next_batch_is_decoded_in_the_background_and_only_once(monkeypatch):
    decode, calls, done = Picture.decoded, [], threading.Semaphore(0)
    rows = rows_of([{"image": "0.png", "caption": "ab"[:n]} for n in range(4)], "image")

    def noting(self):
        calls.append(threading.current_thread().name)
        done.release()
        return decode(self)

    monkeypatch.setattr(Picture, "decoded", noting)
    loader = Loader(rows, BatchSizes(2), 0, epochs=1)
    loader.batch(0)
    assert all(done.acquire(timeout=60) for _ in range(4))
    assert not loader.batch(2)[0]["has_source"].any()
    assert len(calls) == 4 and all(name.startswith("images") for name in calls)


def test_each_answer_of_a_pair_has_its_own_images():
    said = {"role": "assistant", "content": "A"}
    row = {
        "prompt": "Q",
        "chosen": [said, *turns("0.png", answer="B")],
        "rejected": [said, *turns("1.png", answer="C")],
    }
    assert (batch_of([row], type="preference")["pixels"][0] == [small(0), small(1)]).all()
