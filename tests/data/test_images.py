"""Each way that a dataset holds an image comes to the same pixels, in the same place in the chat."""

import base64
import io
import json
import shutil
from pathlib import Path

import datasets
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from infer_engines.images.decoding import read_image
from infer_engines.images.references import separate_images
from swiftlite import InvalidRequestError
from swiftlite.data.dataset import Dataset
from swiftlite.templates.prompting import Prompting
from tests.support import vision
from tests.support.files import chat, write

A, B = vision.picture(0), vision.picture(1)
PNG = vision.encoded(A)
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture(autouse=True)
def _pictures(_in_a_folder_of_its_own):
    Path("data/pics").mkdir(parents=True)
    A.save("data/pics/a.png")
    B.save("data/pics/b é.png")


def seen(dataset):
    """For each row, the texts and the images that the model gets, in order."""
    return [example.problem or _seen(example) for example in dataset]


def _seen(example):
    if not example.images:
        return [message["content"] for message in example.messages]
    request = Prompting().request(example.images.messages, images=example.images.listed)
    messages, images = separate_images(request.messages, request.images)
    pixels, found = map(read_image, images), []
    for content in (message["content"] for message in messages):
        parts = [{"text": content}] if isinstance(content, str) else content
        found += [part.get("text") or next(pixels) for part in parts]
    return [Image.frombytes("RGB", item.size, item.tobytes()) if hasattr(item, "size") else item for item in found]


def part(**fields):
    return {"messages": chat([fields, {"type": "text", "text": "Q"}])}


@pytest.mark.parametrize(
    "row",
    [
        {"query": "<image>Q", "images": ["pics/a.png"]},
        {"query": "<img>pics/a.png</img>Q"},
        {"query": "Q", "Image": " pics/a.png "},
        {"query": "Q", "images": "data/pics/a.png"},
        {"query": "Q", "images": ["pics\\a.png", None, ""]},
        {"query": "Q", "images": [{"bytes": None, "path": "pics/a.png"}]},
        {"query": "Q", "images": [{"bytes": BASE64, "path": "gone.png"}]},
        {"query": "Q", "images": [BASE64]},
        {"query": "Q", "images": [], "image": f"data:image/png;base64,{BASE64}"},
        {"conversations": [{"from": "human", "value": "<image>Q"}], "image": "pics/a.png"},
        part(type="image_url", image_url={"url": f"data:image/png;base64,{BASE64}"}),
        part(type="image_url", image_url="pics/a.png"),
        part(type="image", image="pics/a.png"),
        part(type="image") | {"images": ["pics/a.png"]},
    ],
    ids=lambda row: json.dumps(row)[:70],
)
def test_forms_in_json(row):
    assert seen(Dataset.open([write("data/a.jsonl", [row])])) == [[A, "Q"]]


def test_several_across_turns_and_none():
    both = ["pics/a.png", "pics/b é.png"]
    rows = [
        {"messages": chat("1<image>", "<image>", "<image>2", system="S"), "images": both},
        {"messages": chat("1", "A", "2", system="S"), "images": both},
        {"query": "Q", "images": None},
    ]
    assert seen(Dataset.open([write("data/a.jsonl", rows)])) == [
        ["S", "1", A, "<image>", B, "2"],
        ["S", A, B, "1", "A", "2"],
        ["Q"],
    ]


def test_img_tags_are_images_only_around_a_path_that_the_user_wrote():
    rows = [
        {"messages": chat("1<img>pics/a.png</img>", "<img>gone.png</img>", "<img>pics/b é.png</img>2")},
        {"query": "Is <img>this</img> HTML?"},
        {"query": "<img>gone.png</img>", "image": "pics/a.png"},
        {"query": "<img>gone.png</img>"},
    ]
    *good, bad = seen(Dataset.open([write("data/a.jsonl", rows)]))
    assert good == [["1", A, "<img>gone.png</img>", B, "2"], [rows[1]["query"]], [A, "<img>gone.png</img>"]]
    assert "no image file 'gone.png'" in bad


def test_table():
    text = 'query;images\nQ;pics/a.png\nQ;"[""pics/a.png"", ""pics/b é.png""]"\nQ;[\'pics/a.png\']\nQ;\nQ;[]\n'
    assert seen(Dataset.open([write("data/a.csv", text)])) == [[A, "Q"], [A, B, "Q"], [A, "Q"], ["Q"], ["Q"]]


def test_image_columns_of_arrow_and_parquet_fail_only_their_own_row():
    cells = [[{"bytes": PNG, "path": None}], [{"bytes": b"broken", "path": "a.png"}], []]
    features = datasets.Features(query=datasets.Value("string"), images=datasets.List(datasets.Image()))
    table = datasets.Dataset.from_dict({"query": ["Q"] * 3, "images": cells}, features)
    table.save_to_disk("saved")
    table.to_parquet("a.parquet")
    for dataset in (Dataset.open(["saved"]), Dataset.open(["a.parquet"]), Dataset.of_rows(table)):
        first, broken, text = dataset
        assert seen([first, text]) == [[A, "Q"], ["Q"]]
        with pytest.raises(InvalidRequestError, match="corrupt"):
            seen([broken])
    assert table[0]["images"][0].size == A.size  # the caller's own still decodes

    parquet.write_table(pyarrow.table({"query": ["Q"], "image": [PNG]}), "raw.parquet")
    assert seen(Dataset.open(["raw.parquet"])) == [[A, "Q"]]


def test_rows_in_memory():
    exif = Image.Exif()
    exif[0x112] = 3
    upside_down = Image.open(io.BytesIO(vision.encoded(A.rotate(180), exif=exif)))
    rows = [{"query": "Q", "image": image} for image in (A, upside_down, PNG, Path("data/pics/a.png"))]
    assert seen(Dataset.of_rows(rows)) == [[A, "Q"]] * 4


def test_folder_of_images_with_their_metadata():
    write("data/pics/metadata.jsonl", [{"file_name": name, "query": "Q"} for name in ("a.png", "b é.png")])
    assert seen(Dataset.open(["data/pics"])) == [[A, "Q"], [B, "Q"]]


def test_names_as_a_mac_or_a_shell_spells_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    A.save("data/pics/a e\u0301.png")
    row = {"query": "Q", "images": ["pics/a é.png", "pics/b e\u0301.png", "~/data/pics/a.png"]}
    assert seen(Dataset.open([write("data/a.jsonl", [row])])) == [[A, B, A, "Q"]]


def test_root_image_dir(monkeypatch):
    monkeypatch.setenv("ROOT_IMAGE_DIR", "data/pics")
    assert seen(Dataset.open([write("a.jsonl", [{"query": "Q", "image": "a.png"}])])) == [[A, "Q"]]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"image": "pics/c.png"}, "there is no image file 'pics/c.png' in "),
        ({"image": "~a\0"}, "there is no image file"),
        ({"image": "twice.png"}, "give its whole path"),
        ({"image": 7}, "an image must be a path"),
        ({"image": {"name": "a.png"}}, "one with bytes, a path or a url"),
        ({"image": "pics/a.png", "images": ["pics/a.png"]}, "both have images"),
        ({"image": "pics/a.png", "query": "Where is <ref-object>?", "objects": {"ref": ["it"]}}, "write them out"),
    ],
)
def test_a_fault_fails_its_row_alone(cells, cause):
    A.save("twice.png")
    B.save("data/twice.png")
    bad, good = seen(Dataset.open([write("data/a.jsonl", [{"query": "Q"} | cells, {"query": "R"}])]))
    assert (cause in bad, good) == (True, ["R"])


def test_digest_follows_what_the_files_show():
    write("data/a.jsonl", [{"query": "Q", "image": "pics/a.png"}])
    shutil.copytree("data", "moved")
    assert Dataset.open(["moved/a.jsonl"]).digest == Dataset.open(["data/a.jsonl"]).digest
    B.save("moved/pics/a.png")
    assert Dataset.open(["moved/a.jsonl"]).digest != Dataset.open(["data/a.jsonl"]).digest
