"""An image comes out as a viewer shows it, from wherever it is, or is refused with the cause."""

import base64
import http.server
import io
import os
import threading

import numpy as np
import pytest
from PIL import Image, ImageFile

from infer_engines.images import sources
from infer_engines.images.decoding import read_image
from swiftlite import InvalidRequestError
from tests.support.vision import encoded, picture

PICTURE = picture(size=(12, 8))
PIXELS = np.asarray(PICTURE)
ORIENTATION = 0x0112
# What the EXIF standard says that a viewer does to the stored rows and columns.
SHOWN = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS, -1),
    7: np.rot90(PIXELS, 2).transpose(1, 0, 2),
    8: np.rot90(PIXELS, 1),
}


def colour_of(reference):
    image = read_image(reference)
    assert image.mode == "RGB"
    return image.getpixel((0, 0))


@pytest.mark.parametrize("orientation", SHOWN)
def test_exif_orientation_is_applied_once(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    file = encoded(PICTURE, exif=exif)
    opened = Image.open(io.BytesIO(file))
    for reference in (file, opened, read_image(file)):
        np.testing.assert_array_equal(read_image(reference), SHOWN[orientation])
    np.testing.assert_array_equal(opened, PIXELS)


@pytest.mark.parametrize(
    ("mode", "stored", "format", "shown"),
    [
        ("RGBA", (10, 20, 30, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "PNG", (255, 127, 127)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("L", 77, "PNG", (77, 77, 77)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("I;16", 257 * 100, "PNG", (100, 100, 100)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("CMYK", (255, 0, 0, 0), "TIFF", (0, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
    ],
)
def test_colours(mode, stored, format, shown):
    image = Image.new(mode, (8, 8), stored)
    assert colour_of(image) == colour_of(encoded(image, format)) == shown


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_transparent_palette_entry_is_white(format):
    assert colour_of(encoded(Image.new("P", (8, 8), 0), format, transparency=0)) == (255, 255, 255)


def test_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (8, 8), name) for name in ("red", "blue"))
    assert colour_of(encoded(red, "GIF", save_all=True, append_images=[blue])) == (255, 0, 0)


def test_every_kind_of_reference(tmp_path):
    file = encoded(PICTURE)
    (path := tmp_path / "a picture é.png").write_bytes(file)
    wrapped = "data:image/png;base64," + base64.encodebytes(file).decode()
    as_datasets = [{"bytes": file, "path": "elsewhere.png"}, {"bytes": None, "path": str(path)}]
    for reference in [path, str(path), path.as_uri(), bytearray(file), wrapped, {"url": wrapped}, *as_datasets]:
        np.testing.assert_array_equal(read_image(reference), PIXELS)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (b"", "corrupt"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "none of the formats"),
        (encoded(picture())[:-40], "truncated"),
        (b"P5 8193 8192 255\n", "8193x8192"),
        (b"P5 90000 90000 255\n", "more than the limit"),
        (Image.new("RGB", (0, 4)), "0x4"),
        ("data:image/png;base64,@@@", "base64"),
        ("missing.png", "no such file"),
        (".", "not a file"),
        (42, "a path, a URL"),
        ({"name": "a.png"}, "bytes, a path or a url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(reference, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read_image(reference)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF"])
def test_truncated_file_is_refused_whatever_another_library_told_pillow(monkeypatch, format):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = encoded(picture(), format)
    assert read_image(file).size == picture().size
    with pytest.raises(InvalidRequestError):
        read_image(file[: len(file) * 3 // 4])


def test_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InvalidRequestError, match="not a file"):
        read_image(pipe)


@pytest.fixture
def site():
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            moved = {"/moved": "/picture", "/ftp": "ftp://127.0.0.1/picture"}.get(self.path)
            self.send_response(302 if moved else 404 if self.path == "/gone" else 200)
            self.send_header("Location", moved)
            self.end_headers()
            if self.path == "/stalled":
                finished.wait()
            self.wfile.write(encoded(PICTURE) if self.path == "/picture" else b"")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        finished.set()
        server.shutdown()


def test_url(site, monkeypatch):
    np.testing.assert_array_equal(read_image(f"{site}/moved"), PIXELS)
    for path, cause in {"/gone": "404", "/ftp": "not HTTP"}.items():
        with pytest.raises(InvalidRequestError, match=cause):
            read_image(site + path)
    monkeypatch.setattr(sources, "DOWNLOAD_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match="timed out"):
        read_image(f"{site}/stalled")


def test_limit_on_a_file_holds_for_every_origin(site, monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", len(file := encoded(PICTURE)) - 1)
    (path := tmp_path / "large.png").write_bytes(file)
    for reference in (file, path, f"{site}/picture", "data:;base64," + base64.b64encode(file).decode()):
        with pytest.raises(InvalidRequestError, match="larger than the limit"):
            read_image(reference)
