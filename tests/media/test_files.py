"""Images and videos as people save them, and as they get damaged."""

import random
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image, ImageOps

from shoal.services.engine.spec import VisionSpec
from shoal.services.infra.errors import InvalidRequestError
from shoal.services.media import videos
from shoal.services.media.allowance import MOST_PIXELS, DecodeBudget
from shoal.services.media.images import read_image
from shoal.services.media.videos import read_video
from support.images import SIDE, filmed, noise, saved

VISION = VisionSpec(SIDE, 16, 0, 3 * SIDE, frames_per_s=1, most_frames=8, parameters=0)
PHOTO = noise(90, 50)
GREYS = [Image.new("RGB", (64, 48), (6 * index,) * 3) for index in range(40)]


def tiles(data):
    return read_image("image", data, VISION, DecodeBudget(), is_detailed=True).tiles


def watched(data, allowance=None):
    return read_video("video", data, VISION, allowance or DecodeBudget())


def test_an_image_reads_the_same_however_it_is_stored():
    turned, grey, clear = Image.Exif(), PHOTO.convert("L"), PHOTO.convert("RGBA")
    turned[0x0112] = 6
    clear.putalpha(0)
    for data, plain in (
        (saved(PHOTO, "BMP"), PHOTO),
        (saved(PHOTO, exif=b"Exif\0\0junk"), PHOTO),
        (saved(PHOTO, "WEBP", lossless=True), PHOTO),
        (saved(PHOTO.rotate(90, expand=True), exif=turned), PHOTO),
        (saved(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey),
        (saved(PHOTO.quantize(), "GIF"), PHOTO.quantize().convert("RGB")),
        (saved(clear), Image.new("RGB", PHOTO.size, "white")),
    ):
        assert tiles(data) == tiles(saved(plain))
    assert len(tiles(saved(PHOTO.convert("CMYK"), "JPEG"))) == 3 * 2 + 1
    assert len(tiles(saved(noise(5000, 1)))) == 3 + 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"%PDF-1.7", "not an image in PNG, JPEG"),
        (saved(PHOTO, "TIFF"), "not an image in"),
        (saved(PHOTO)[:3000], "the image is damaged"),
        (saved(Image.new("1", (8000, 7000))), "over 50,000,000 pixels"),
        (saved(Image.new("1", (50_000_000, 1))), "over 65,535 on a side"),
    ],
    ids=["text", "tiff", "cut", "large", "long"],
)
def test_a_bad_image_is_refused_with_the_cause(data, cause):
    with pytest.raises(InvalidRequestError, match=f"^image: .*{cause}"):
        tiles(data)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("matroska", "mpeg4"), ("avi", "mpeg4")],
)
def test_frames_are_spread_over_a_video_and_named_by_their_times(container, codec):
    shown = watched(filmed(GREYS, 10, container, codec))
    assert [tile[0] for tile in shown.tiles] == pytest.approx([0, 78, 156, 234], abs=4)
    assert "series of four frames from a 0:00:04 [H:MM:SS] video" in shown.text
    assert [part[:5] for part in shown.text.split("Frame from ")[1:]] == [
        f"00:0{s}" for s in "0123"
    ]


def test_a_long_video_gives_the_most_frames_and_a_short_one_at_least_one():
    assert len(watched(filmed(GREYS)).tiles) == 8
    assert len(watched(filmed(GREYS[:2], 30)).tiles) == 1


def test_a_bad_video_is_refused_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(whole := filmed(GREYS))
    naming_another = f"ffconcat version 1.0\nfile {tmp_path}/other.mp4\n".encode()
    for data in (whole[: len(whole) // 2], saved(PHOTO), naming_another):
        with pytest.raises(InvalidRequestError, match=r"^video: not a whole video in MP4"):
            watched(data)
    with pytest.raises(InvalidRequestError, match="frames have over 9,437,184 pixels"):
        watched(filmed([Image.new("RGB", (4096, 2400))]))
    with pytest.raises(InvalidRequestError, match="codec"):
        watched(filmed(GREYS, container="matroska", codec="ffv1"))
    monkeypatch.setattr(videos, "MOST_FRAMES", 39)
    with pytest.raises(InvalidRequestError, match="may have 39 frames"):
        watched(whole)


def test_damage_anywhere_gives_tiles_or_a_refusal():
    rng, read = random.Random(0), 0
    files = [filmed(GREYS[:6], container=kind) for kind in ("mp4", "matroska", "avi")]
    for whole in [*files, saved(PHOTO), saved(PHOTO, "JPEG"), saved(PHOTO, "GIF")] * 40:
        data = bytearray(whole)
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(InvalidRequestError):
            found = watched(bytes(data)).tiles if whole in files else tiles(data)
            assert {len(tile) for tile in found} == {3 * SIDE**2}
            read += 1
    assert 0 < read < 240


def test_frames_are_chosen_by_time_where_their_rate_varies():
    durations_ms = [100] * 20 + [3000] * 2
    first, *others = GREYS[: len(durations_ms)]
    shown = watched(saved(first, "GIF", save_all=True, append_images=others, duration=durations_ms))
    assert [tile[0] // 6 for tile in shown.tiles] == [0, 7, 14, 20, 20, 20, 20, 21]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_is_turned_and_mirrored_as_a_player_would(degrees, mirrored):
    marked = Image.new("RGB", (64, 64))
    marked.paste("white", (0, 0, 32, 16))
    [tile] = watched(filmed([marked], turn=(degrees, mirrored))).tiles
    expected = ImageOps.mirror(marked.rotate(degrees)) if mirrored else marked.rotate(degrees)
    assert [level > 128 for level in tile] == [level > 128 for level in expected.tobytes()]


def test_a_requests_files_share_one_allowance():
    allowance, clip = DecodeBudget(), filmed(GREYS)
    allowance.spend("", MOST_PIXELS - 2 * 40 * 64 * 48 + 1)
    watched(clip, allowance)
    with pytest.raises(InvalidRequestError, match="4,000,000,000 pixels in all"):
        watched(clip, allowance)
