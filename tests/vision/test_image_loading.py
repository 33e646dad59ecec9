"""Photos as people have them."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from env_runners.prompts.image_loading import decode_image
from learner.cli.check import findings
from rewards.base.errors import InputError
from tests.runs import KEYS
from tests.vision.models import noise


def saved(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


def seen(data):
    return np.asarray(decode_image(data).image).astype(int)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # "Turn it clockwise to view it."
    sideways = saved(noise(0).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode_image(sideways).key == decode_image(noise(0)).key != decode_image(noise(1)).key


def test_transparency_shows_white_and_not_what_lies_under_it():
    palette = Image.new("P", (4, 4), 0)
    palette.putpalette([255, 0, 0])
    for data in (
        saved(Image.new("RGBA", (4, 4), (255, 0, 0, 0))),
        saved(Image.new("LA", (4, 4), (0, 0))),
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
    ):
        assert (seen(data) == 255).all()
    assert seen(saved(Image.new("RGBA", (4, 4), (0, 0, 0, 128))))[0, 0].tolist() == [127] * 3


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (8, 8), 90), "JPEG", [90] * 3),
        (Image.fromarray(np.full((8, 8), 90 << 8, np.uint16)), "PNG", [90] * 3),
        (Image.new("1", (8, 8), 1), "TIFF", [255] * 3),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", [255, 0, 0]),
        (Image.new("RGB", (8, 8), (0, 51, 204)).convert("P"), "PNG", [0, 51, 204]),
    ],
)
def test_every_mode_keeps_its_colour(image, kind, colour):
    assert abs(seen(saved(image, kind)) - colour).max() <= 2


def claiming(width, height):
    """A PNG of a few bytes, whose header claims a size."""
    data = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "there is no image"),
        (b"<html>Not found</html>", "isn't in a known format"),
        (saved(noise(0), "JPEG")[:700], "can't be decoded"),
        (claiming(12_000, 12_000), "over 120,000,000 pixels"),
        (claiming(100_000, 100_000), "over 120,000,000 pixels"),
    ],
    ids=["missing", "html", "cut short", "large", "huge"],
)
def test_check_names_the_row_of_a_bad_image(vlm_folder, tmp_path, data, message):
    noise(0).save(tmp_path / "good.png")
    if data is not None:
        (tmp_path / "bad.png").write_bytes(data)
    rows = [{"question": "?", "image": "bad.png" if n == 50 else "good.png"} for n in range(1, 99)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys = {"dataset": str(tmp_path / "rows.jsonl"), "rewards": ["think_format"]}
    with pytest.raises(InputError, match=rf"rows\.jsonl line 50: .*{message}"):
        list(findings(KEYS | keys | {"model_id": vlm_folder("idefics3")}))
