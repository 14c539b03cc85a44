"""Images and videos as people save them, and as they get damaged."""

import random
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from shoal.services.engine.spec import VisionSpec
from shoal.services.errors import InvalidRequestError
from shoal.services.media import videos
from shoal.services.media.images import read_image
from shoal.services.media.videos import read_video
from support.pictures import SIDE, filmed, noise, saved

VISION = VisionSpec(SIDE, 16, 0, 3 * SIDE, frames_per_s=1, most_frames=8, parameters=0)
PICTURE = noise(90, 50)
GREYS = [Image.new("RGB", (64, 48), (6 * index,) * 3) for index in range(40)]


def tiles(data):
    return read_image("image", data, VISION, is_detailed=True).tiles


def test_an_image_reads_the_same_however_it_is_stored():
    turned, grey, clear = Image.Exif(), PICTURE.convert("L"), PICTURE.convert("RGBA")
    turned[0x0112] = 6
    clear.putalpha(0)
    for data, plain in (
        (saved(PICTURE, "BMP"), PICTURE),
        (saved(PICTURE, "WEBP", lossless=True), PICTURE),
        (saved(PICTURE.rotate(90, expand=True), exif=turned), PICTURE),
        (saved(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey),
        (saved(PICTURE.quantize(), "GIF"), PICTURE.quantize().convert("RGB")),
        (saved(clear), Image.new("RGB", PICTURE.size, "white")),
    ):
        assert tiles(data) == tiles(saved(plain))
    assert len(tiles(saved(PICTURE.convert("CMYK"), "JPEG"))) == 3 * 2 + 1
    assert len(tiles(saved(noise(5000, 1)))) == 3 + 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"%PDF-1.7", "not an image in PNG, JPEG"),
        (saved(PICTURE, "TIFF"), "not an image in"),
        (saved(PICTURE)[:3000], "the image is damaged"),
        (saved(Image.new("1", (8000, 7000))), "over 50,000,000 pixels"),
    ],
    ids=["text", "tiff", "cut", "large"],
)
def test_a_bad_image_is_refused_with_the_cause(data, cause):
    with pytest.raises(InvalidRequestError, match=f"^image: .*{cause}"):
        tiles(data)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("matroska", "mpeg4"), ("avi", "mpeg4")],
)
def test_frames_are_spread_over_a_video_and_named_by_their_times(container, codec):
    shown = read_video("video", filmed(GREYS, 10, container, codec), VISION)
    assert [tile[0] for tile in shown.tiles] == pytest.approx([0, 78, 156, 234], abs=4)
    assert "series of four frames from a 0:00:04 [H:MM:SS] video" in shown.text
    assert [part[:5] for part in shown.text.split("Frame from ")[1:]] == [
        f"00:0{s}" for s in "0123"
    ]


def test_a_long_video_gives_the_most_frames_and_a_short_one_at_least_one():
    assert len(read_video("video", filmed(GREYS), VISION).tiles) == 8
    assert len(read_video("video", filmed(GREYS[:2], 30), VISION).tiles) == 1


def test_a_bad_video_is_refused_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(whole := filmed(GREYS))
    naming_another = f"ffconcat version 1.0\nfile {tmp_path}/other.mp4\n".encode()
    for data in (whole[: len(whole) // 2], saved(PICTURE), naming_another):
        with pytest.raises(InvalidRequestError, match=r"^video: not a whole video in MP4"):
            read_video("video", data, VISION)
    with pytest.raises(InvalidRequestError, match="frames have over 9,437,184 pixels"):
        read_video("video", filmed([Image.new("RGB", (4096, 2400))]), VISION)
    with pytest.raises(InvalidRequestError, match="codec"):
        read_video("video", filmed(GREYS, container="matroska", codec="ffv1"), VISION)
    monkeypatch.setattr(videos, "MOST_FRAMES", 39)
    with pytest.raises(InvalidRequestError, match="may have 39 frames"):
        read_video("video", whole, VISION)


def test_damage_anywhere_gives_tiles_or_a_refusal():
    rng, read = random.Random(0), 0
    files = [filmed(GREYS[:6], container=kind) for kind in ("mp4", "matroska", "avi")]
    for whole in [*files, saved(PICTURE), saved(PICTURE, "JPEG"), saved(PICTURE, "GIF")] * 40:
        data = bytearray(whole)
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(InvalidRequestError):
            found = read_video("", bytes(data), VISION).tiles if whole in files else tiles(data)
            assert {len(tile) for tile in found} == {3 * SIDE**2}
            read += 1
    assert 0 < read < 240
