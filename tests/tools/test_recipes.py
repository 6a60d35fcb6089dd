"""The blocks of docs/recipes.md train, save, resume and predict on DirectML as they do on the CPU."""

import csv
import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from conftest import unavailable
from PIL import Image, ImageDraw
from support import ROOT, run_python

pytestmark = [pytest.mark.slow, pytest.mark.directml]
PAGE = (ROOT / "docs/recipes.md").read_text("utf-8")
TRAINER, PREDICT, TRAIN, LIGHTNING = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
NEWEST = ROOT / ".cache/newest-libraries"  # scripts/test.py fills it

# It ends the process, because both libraries catch the exceptions of their requests.
NO_NETWORK = """
import os, sys, torch

def refuse(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("The recipe tried the network:", event, args, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(refuse)
"""
ON_THE_GPU = """
from torch.optim.optimizer import register_optimizer_step_pre_hook

@register_optimizer_step_pre_hook
def check_device(optimizer, args, kwargs):
    assert not any(each.is_cpu for group in optimizer.param_groups for each in group["params"])
"""


@pytest.fixture(params=["pinned", "newest"])
def libraries(request, monkeypatch):
    """What the recipes' processes import."""
    if request.param == "newest":
        if not NEWEST.exists():
            unavailable("scripts/test.py has not installed the newest libraries")
        monkeypatch.setenv("PYTHONPATH", str(NEWEST), prepend=os.pathsep)
    elif not all(map(find_spec, ("transformers", "accelerate", "ultralytics"))):
        unavailable("needs transformers, accelerate and ultralytics")


def run(folder, *blocks, on_cpu=False, exit_code=0):
    """On the CPU it is the libraries alone, without patch()."""
    code = "\n".join([NO_NETWORK, *blocks])
    if on_cpu:
        code = code.replace("torch_directml.device()", 'torch.device("cpu")').replace("torch_dml_ops.patch()", "")
    offline = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder / "settings")}
    done = run_python(code=code, cwd=folder, env=os.environ | offline | {"PYTHONUTF8": "1"}, encoding="utf-8")
    assert done.returncode == exit_code, done.stderr[-4000:]
    assert not re.findall(".*through the CPU.*", done.stderr)
    return done.stdout + done.stderr


def files_of(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def pictures(count, side):
    """Each with the class of its one rectangle, and that rectangle's centre and size as shares of the side."""
    for number in range(count):
        box = (torch.rand(4) * 0.3 + 0.3).tolist()
        x, y, width, height = (side * each for each in box)
        image = Image.fromarray(torch.randint(99, (side, side, 3), dtype=torch.uint8).numpy())
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        ImageDraw.Draw(image).rectangle(corners, ("red", "blue")[number % 2])
        yield image, number % 2, box


def test_trainer(directml, libraries, tmp_path):
    import transformers
    from safetensors.torch import load_file
    from torchvision.transforms.functional import to_tensor

    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.DetrConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **{"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False},
        **{"backbone_config": backbone, "d_model": 16, "num_queries": 3, "num_labels": 2, "init_std": 0.2},
    )
    transformers.DetrForObjectDetection(config).save_pretrained(cpu / "detector")
    examples = [
        {"pixel_values": to_tensor(image), "labels": {"class_labels": torch.tensor([n]), "boxes": torch.tensor([box])}}
        for side in (32, 40, 50, 70)
        for image, n, box in pictures(4, side)
    ]
    torch.save(examples, cpu / "examples.pt")
    shutil.copytree(cpu, gpu)

    def losses(folder):
        history = json.loads((folder / "run/checkpoint-4/trainer_state.json").read_text())["log_history"]
        return [each["loss"] for each in history]

    run(cpu, TRAINER, on_cpu=True)
    assert len(losses(cpu)) == 4
    run(gpu, ON_THE_GPU, TRAINER)
    assert losses(gpu) == pytest.approx(losses(cpu), rel=1e-3)
    unbroken = load_file(gpu / "trained/model.safetensors")

    for later in "run/checkpoint-4", "trained":
        shutil.rmtree(gpu / later)
    printed = run(gpu, ON_THE_GPU, TRAINER)
    assert printed.count("{'loss'") == 2
    assert losses(gpu) == pytest.approx(losses(cpu), rel=1e-3)
    torch.testing.assert_close(load_file(gpu / "trained/model.safetensors"), unbroken)

    finished = files_of(gpu)
    assert "This run has finished" in run(gpu, TRAINER, exit_code=1)
    assert files_of(gpu) == finished

    for whole in "run", "trained":
        shutil.rmtree(gpu / whole)
    mixed = TRAINER.replace("MIXED_PRECISION = False", "MIXED_PRECISION = True")
    resumed = 'import shutil; shutil.rmtree("run/checkpoint-4"); shutil.rmtree("trained")'
    scaled = 'assert trainer.accelerator.scaler.state_dict()["_growth_tracker"] == 4'
    run(gpu, ON_THE_GPU, mixed, resumed, mixed, scaled)
    assert losses(gpu) == pytest.approx(losses(cpu), rel=2e-2)
    assert losses(gpu) != pytest.approx(losses(cpu), rel=1e-5)


# With untrained batch norms the features would fade to nothing, and every score would be the same.
TINY_YOLO = """
import torch
from ultralytics.data.loaders import LoadImagesAndVideos
from ultralytics.nn.tasks import DetectionModel, yaml_model_load

torch.manual_seed(0)
model = DetectionModel(yaml_model_load("yolo11n.yaml") | {"nc": 2, "scales": {"n": [0.3, 0.125, 1024]}}, verbose=False)
images = torch.stack([torch.tensor(image[0]) for _, image, _ in LoadImagesAndVideos("images")])
for norm in model.modules():
    if isinstance(norm, torch.nn.BatchNorm2d):
        norm.momentum = 1
        norm.weight.data.fill_(0.3)
model(images.flip(3).permute(0, 3, 1, 2) / 255)
for head in model.model[-1].cv3:
    head[-1].bias.data.fill_(-1.2)
torch.save({"model": model, "train_args": {}}, "yolo11n.pt")
"""
FIRST_EPOCH = f"""
from ultralytics.utils.callbacks import default_callbacks

default_callbacks["on_model_save"].append(lambda trainer: sys.exit())
try:
    exec({TRAIN!r})
except SystemExit:
    default_callbacks["on_model_save"].pop()
"""


def test_ultralytics(directml, libraries, tmp_path):
    import matplotlib

    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    for name in "images", "labels", "settings/Ultralytics":
        (cpu / name).mkdir(parents=True)
    # Or it would download a font.
    for folder in "settings", "settings/Ultralytics":
        shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), cpu / folder / "Arial.ttf")
    for number, (image, label, box) in enumerate(pictures(8, 128)):
        image.save(cpu / f"images/{number}.png")
        (cpu / f"labels/{number}.txt").write_text(" ".join(map(str, [label, *box])))
    shutil.copy(cpu / "images/0.png", cpu / "photo.png")
    data = {"path": str(cpu), "train": "images", "val": "images", "names": ["red", "blue"]}
    (cpu / "data.yaml").write_text(json.dumps(data))

    def outcome(folder, printed):
        assert re.search("Resuming training .* from epoch 2", printed)
        assert re.search(r"Validating .*best\.pt", printed)
        rows = csv.DictReader((folder / "runs/train/results.csv").read_text().splitlines())
        losses = [[float(value) for name, value in row.items() if name.endswith("loss")] for row in rows]
        return json.loads(re.search(r"^\[\[.*\]\]$", printed, re.MULTILINE)[0]), losses

    right_boxes, right_losses = outcome(cpu, run(cpu, TINY_YOLO, PREDICT, FIRST_EPOCH, TRAIN, on_cpu=True))
    shutil.copytree(cpu, gpu, ignore=shutil.ignore_patterns("runs"))
    printed = run(gpu, ON_THE_GPU, PREDICT, "assert not results[0].boxes.data.is_cpu", FIRST_EPOCH)
    boxes, losses = outcome(gpu, printed + run(gpu, ON_THE_GPU, TRAIN))

    assert len(boxes) > 1
    torch.testing.assert_close(boxes, right_boxes, rtol=1e-3, atol=1e-3)
    assert len(losses) == 2
    torch.testing.assert_close(losses, right_losses, rtol=1e-3, atol=0)

    finished = files_of(gpu / "runs")
    assert "This run has finished" in run(gpu, TRAIN, exit_code=1)
    assert files_of(gpu / "runs") == finished


PROJECT = """
import sys, lightning, torch, torch_dml_ops

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.SiLU())

    def training_step(self, images):
        loss = torch_dml_ops.roi_pool(self.features(images), [torch.tensor([[1.0, 1, 9, 9]])] * 2, 2).square().mean()
        self.log("loss", loss)
        print("\\nThe loss is", loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)

torch.manual_seed(0)
module, loader = Module(), torch.utils.data.DataLoader(torch.rand(4, 3, 16, 16), 2)
"""


@pytest.mark.parametrize("libraries", ["newest"], indirect=True)
def test_lightning(directml, libraries, tmp_path):
    def losses(name, *blocks, **options):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "project.py").write_text(PROJECT)
        return list(map(float, re.findall(r"The loss is (\S+)", run(tmp_path / name, *blocks, **options))))

    expected = losses("cpu", LIGHTNING, on_cpu=True)
    assert len(expected) == 4
    first = losses("gpu", ON_THE_GPU, LIGHTNING.replace("max_epochs=2", "max_epochs=1"))
    assert first + losses("gpu", ON_THE_GPU, LIGHTNING) == pytest.approx(expected, rel=1e-3)
    finished = files_of(tmp_path / "gpu/run")
    assert not losses("gpu", LIGHTNING)
    assert files_of(tmp_path / "gpu/run") == finished
