import json
import os
import re
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from support import ROOT, is_directml, run_python
from torchvision.ops import box_iou

import torch_dml_ops as dml

EXAMPLES = ROOT / "examples"


def run_example(name, device, *args):
    done = run_python(EXAMPLES / name, "--device", "directml" if is_directml(device) else "cpu", *args)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_raw_ops(capsys):
    runpy.run_path(str(EXAMPLES / "raw_ops.py"))
    assert "[2, 3, 7, 7]" in capsys.readouterr().out


@pytest.fixture
def load(monkeypatch):
    """load(name, *its arguments): an example's globals."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def loaded(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        return runpy.run_path(str(EXAMPLES / name))

    return loaded


def test_drop_in(load, our_device, capsys):
    load("drop_in.py", "--device", "directml" if is_directml(our_device) else "cpu")
    assert "The results are equal: True" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.network
def test_detect_finds_and_draws_the_cup_the_table_and_the_spoon(tmp_path):
    printed = run_example("detect.py", torch.device("cpu"), "--output", tmp_path / "found.png")
    found = {label: json.loads(box) for label, box in re.findall(r"^(.*): [\d.]+ at (.*)", printed, re.MULTILINE)}
    expected = {"cup": [170, 15, 410, 290], "dining table": [0, 0, 600, 400], "spoon": [325, 65, 425, 330]}
    assert list(found) == list(expected)
    assert box_iou(*(torch.tensor(list(boxes.values())) for boxes in (found, expected))).diagonal().min() > 0.9
    left, top, _, bottom = found["cup"]
    assert Image.open(tmp_path / "found.png").getpixel((left, (top + bottom) // 2)) == (255, 255, 0)


def exif_of_a_sideways_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.slow
@pytest.mark.network
def test_detect_finds_the_same_objects_on_directml(load, directml, tmp_path):
    cup, person = Image.fromarray(skimage.data.coffee()), Image.fromarray(skimage.data.astronaut())
    cup.convert("L").save(tmp_path / "grey.png")
    person.rotate(90, expand=True).save(tmp_path / "rotated.jpg", exif=exif_of_a_sideways_photo())
    cup.putalpha(255)
    cup.paste((0, 0, 0, 0), (0, 0, 100, 400))
    cup.save(tmp_path / "transparent.png")
    labels = {"grey.png": "cup", "rotated.jpg": "person", "transparent.png": "cup"}

    example = load("detect.py")
    model, photos = example["load_model"](), [example["open_photo"](tmp_path / name) for name in labels]
    with dml.patch():
        runs = [[example["detect"](model.to(each), photo, 256, 0.9) for photo in photos] for each in ("cpu", directml)]
    for label, expected, actual in zip(labels.values(), *runs, strict=True):
        assert label in [each.label for each in expected]
        assert [each.label for each in actual] == [each.label for each in expected]
        for ours, right in zip(actual, expected, strict=True):
            assert ours.score == pytest.approx(right.score, abs=1e-3)
            assert ours.box == pytest.approx(right.box, abs=0.5)


@pytest.mark.slow
def test_detect_says_when_it_cannot_download(tmp_path):
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = run_python(EXAMPLES / "detect.py", "--device", "cpu", env=variables)
    assert done.returncode == 1
    assert "Cannot download facebook/detr-resnet-50" in done.stderr
    assert "Traceback" not in done.stderr


def test_photos_as_users_bring_them(load, tmp_path):
    open_photo = load("detect.py")["open_photo"]
    grey = Image.fromarray(skimage.data.chelsea()).convert("L")
    grey.paste(255, (0, 0, 9, 9))
    transparent = grey.convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 9, 9))
    variants = [
        (grey, {}),
        (grey.convert("P"), {}),
        (transparent, {}),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        (Image.fromarray((np.asarray(grey) / 255 * 4095).round().astype(np.uint16)), {}),
        (Image.fromarray(np.asarray(grey).astype(np.float32) / 255), {"format": "TIFF"}),
        (Image.fromarray(np.asarray(grey).astype(np.int32) * 1000), {"format": "TIFF"}),
        (grey.rotate(90, expand=True), {"exif": exif_of_a_sideways_photo()}),
    ]
    for photo, options in variants:
        photo.save(tmp_path / "photo.png", **options)
        assert np.array_equal(open_photo(tmp_path / "photo.png"), grey.convert("RGB"))


def test_detect_takes_a_folder_and_names_each_photo(load, tmp_path, capsys):
    (folder := tmp_path / "photos").mkdir()
    for name in "b.JPG", "a.png":
        Image.new("RGB", (9, 7)).save(folder / name)
    (folder / "notes.txt").touch()
    main = load("detect.py", folder, "--device", "cpu", "--output", tmp_path / "found.png")["main"]
    main.__globals__.update(load_model=torch.nn.Identity, detect=lambda *args: [], dml=mock.Mock())
    main()
    pairs = re.findall(r"In .*(\w\.\w+):\nWrote .*(found-.)", capsys.readouterr().out)
    assert pairs == [("a.png", "found-1"), ("b.JPG", "found-2")]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([__file__], "cannot read"),
        ([EXAMPLES], "there is no photo in"),
        (["--size", 0], "--size must be"),
        (["--threshold", "nan"], "--threshold must be"),
    ],
)
def test_detect_names_a_bad_argument(load, capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        load("detect.py", *args)["main"]()
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_train_follows_torchvision(our_device, tmp_path):
    printed = run_example("train.py", our_device, "--output", tmp_path / "loss.png")
    ours, theirs = (
        list(map(float, re.findall(r"\d+\.\d+", line))) for line in printed.splitlines() if "losses" in line
    )
    assert ours[:5] == pytest.approx(theirs[:5], abs=1e-5)
    assert ours[-1] < min(1.25 * theirs[-1], ours[0] / 5)
    assert (tmp_path / "loss.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("precision", [[], ["--amp"]], ids=["float32", "mixed"])
def test_train_resumed_halfway_ends_as_an_unbroken_run(our_device, tmp_path, precision):
    def train(name, *args):
        files = "--checkpoint", tmp_path / name, "--output", tmp_path / "loss.png"
        printed = run_example("train.py", our_device, "--steps", 12, *files, *precision, *args)
        return printed, torch.load(tmp_path / name, "cpu", weights_only=True)

    printed, unbroken = train("unbroken.pt")
    ours, theirs = (float(loss) for loss in re.findall(r"last 50: (.*)", printed))
    assert ours == pytest.approx(theirs, rel=5e-3)
    assert len(train("resumed.pt", "--stop-at", 6)[1]["losses"]) == 6
    printed, resumed = train("resumed.pt")
    assert "Resuming after step 6" in printed
    assert (resumed["losses"], resumed["scaler"]) == (unbroken["losses"], unbroken["scaler"])
    assert bool(resumed["scaler"]) == bool(precision)
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--stop-at", 3], "needs --checkpoint"),
        (["--checkpoint", "absent/run.pt"], "no folder absent"),
        (["--checkpoint", __file__], "cannot resume from"),
        (["--checkpoint", "run.pt", "--amp"], "made with --steps 200"),
    ],
)
@pytest.mark.usefixtures("deterministic")  # which switches it off again
def test_train_names_a_bad_argument(load, capsys, monkeypatch, tmp_path, args, message):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    monkeypatch.chdir(tmp_path)
    example = load("train.py", "--device", "cpu", *args)
    example["Run"](True, torch.device("cpu"), 200).save(tmp_path / "run.pt")
    with pytest.raises(SystemExit, match="2"):
        example["main"]()
    assert message in capsys.readouterr().err
