import re
import runpy

import numpy as np
import pytest
import skimage.data
from PIL import Image
from support import ROOT, is_directml, run_python

EXAMPLES = ROOT / "examples"


def run_example(name, device, *args):
    done = run_python(EXAMPLES / name, "--device", "directml" if is_directml(device) else "cpu", *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_raw_ops(capsys):
    runpy.run_path(str(EXAMPLES / "raw_ops.py"))
    assert "[2, 3, 7, 7]" in capsys.readouterr().out


def test_detect_finds_the_cat(our_device, tmp_path):
    printed = run_example("detect.py", our_device, "--output", tmp_path / "found.png")
    assert re.findall(r"^(.*): [\d.]+ at (.*)", printed, re.MULTILINE) == [("Egyptian cat", "[0, 0, 450, 299]")]
    assert Image.open(tmp_path / "found.png").size == (451, 300)


def test_photos_as_users_bring_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    open_photo = runpy.run_path(str(EXAMPLES / "detect.py"))["open_photo"]
    grey = Image.fromarray(skimage.data.chelsea()).convert("L")
    grey.paste(255, (0, 0, 9, 9))
    transparent, sideways = grey.convert("RGBA"), Image.Exif()
    transparent.paste((0, 0, 0, 0), (0, 0, 9, 9))
    sideways[0x0112] = 6
    variants = [
        (grey, {}),
        (grey.convert("P"), {}),
        (transparent, {}),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        (grey.rotate(90, expand=True), {"exif": sideways}),
    ]
    for photo, options in variants:
        photo.save(tmp_path / "photo.png", **options)
        assert np.array_equal(open_photo(tmp_path / "photo.png"), grey.convert("RGB"))


def test_detect_names_a_file_that_is_no_photo():
    done = run_python(EXAMPLES / "detect.py", __file__)
    assert done.returncode == 2
    assert "cannot read" in done.stderr


def test_train_follows_torchvision(our_device, tmp_path):
    printed = run_example("train.py", our_device, "--output", tmp_path / "loss.png")
    ours, theirs = (
        list(map(float, re.findall(r"\d+\.\d+", line))) for line in printed.splitlines() if "losses" in line
    )
    assert ours[:5] == pytest.approx(theirs[:5], abs=1e-5)
    assert ours[-1] < min(1.25 * theirs[-1], ours[0] / 5)
    assert (tmp_path / "loss.png").exists()
