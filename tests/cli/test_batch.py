"""`lamella batch` on photos as cameras and editors save them."""

import json
import sys

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def photos(folder):
    """Pictures that each show a dark left half and a light right half, once they are upright."""
    levels = np.repeat([[0] * 16 + [255] * 16], 16, axis=0).astype(np.uint8)
    grey, place = Image.fromarray(levels), folder / "photos"
    place.mkdir()
    tags = Image.Exif()
    tags[0x0112] = 6  # A viewer turns it clockwise.
    grey.convert("RGB").transpose(Image.Transpose.ROTATE_90).save(place / "turned.JPG", exif=tags)
    grey.save(place / "grey.png")
    grey.convert("RGB").quantize(2).save(place / "palette.gif")
    grey.convert("RGB").convert("CMYK").save(place / "cmyk.jpg")
    Image.fromarray(levels.astype(np.uint16) * 257).save(place / "deep.png")
    Image.fromarray(levels.astype(np.uint16) * 257).save(place / "deep.tif")
    Image.fromarray(np.dstack([0 * levels] * 3 + [255 - levels])).save(place / "alpha.png")
    return np.broadcast_to(levels / 255, (1, 3, 16, 32))


def test_every_kind_of_photo_gives_what_a_viewer_shows(lamella, folder, photos):
    outcome = lamella("batch relu.onnx photos --out results --scale 1")
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out.startswith("7 computed, 0 done before, 0 failed")
    for path in (folder / "photos").iterdir():
        with np.load(folder / "results" / f"{path.name}.npz") as result:
            np.testing.assert_allclose(result["y"], photos, atol=0.02, err_msg=path.name)


def test_a_bad_file_sets_the_exit_code_but_stops_nothing(lamella, folder, photos):
    whole = (folder / "photos/cmyk.jpg").read_bytes()
    (folder / "photos/cut.jpg").write_bytes(whole[: len(whole) // 2])
    outcome = lamella("batch colours.onnx 'photos/*.jpg' photos/grey.png -o results --json")
    assert outcome.code == 1
    assert json.loads(outcome.out).items() >= {"computed": 2, "failed": 1}.items()
    assert "cut.jpg" in outcome.err


def test_several_inputs_come_from_one_archive(lamella):
    outcome = lamella("batch subtract.onnx both.npz a.npy --out results")
    assert "save each item as a .npz file" in outcome.err
    with np.load("results/both.npz.npz") as result:
        assert result["file"].tolist() == [[4, 5, 6]]


def test_progress_on_a_terminal(lamella, photos, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "files 7/7" in lamella("batch colours.onnx photos --out results").err


def test_a_scheduler_without_dask(lamella, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    outcome = lamella("batch colours.onnx green.png --out results --scheduler unused")
    assert (outcome.code, "lamella[dask]" in outcome.err) == (1, True)


def test_settings_that_suit_no_picture_end_the_job_at_once(lamella, folder):
    outcome = lamella("batch colours.onnx green.png blue.png --out results --mean 123")
    assert (outcome.code, outcome.err.count("scale of 255")) == (1, 1)
    assert not (folder / "results").exists()
