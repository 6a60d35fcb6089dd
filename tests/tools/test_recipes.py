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
from PIL import Image, ImageDraw
from support import ROOT, run_python

pytestmark = [pytest.mark.slow, pytest.mark.directml]
TRAINER, PREDICT, TRAIN = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"), re.DOTALL)

# It ends the process, because both libraries catch the exceptions of their requests.
NO_NETWORK = """
import os, sys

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


def needs(*modules):
    return pytest.mark.skipif(not all(map(find_spec, modules)), reason=f"needs {' and '.join(modules)}")


def run(folder, *blocks, on_cpu=False):
    """On the CPU it is the libraries alone, without patch()."""
    code = "\n".join([NO_NETWORK, *blocks])
    if on_cpu:
        code = code.replace("torch_directml.device()", '"cpu"').replace("torch_dml_ops.patch()", "")
    offline = {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder / "settings")}
    done = run_python(code=code, cwd=folder, env=os.environ | offline | {"PYTHONUTF8": "1"}, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-4000:]
    assert not re.findall(".*through the CPU.*", done.stderr)
    return done.stdout


def pictures(count, side):
    """Each with the class of its one rectangle, and that rectangle's centre and size as shares of the side."""
    for number in range(count):
        box = (torch.rand(4) * 0.3 + 0.3).tolist()
        x, y, width, height = (side * each for each in box)
        image = Image.fromarray(torch.randint(99, (side, side, 3), dtype=torch.uint8).numpy())
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        ImageDraw.Draw(image).rectangle(corners, ("red", "blue")[number % 2])
        yield image, number % 2, box


@needs("transformers", "accelerate")
def test_trainer(directml, tmp_path):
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
        for image, n, box in pictures(16, 32)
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


@needs("ultralytics")
def test_ultralytics(directml, tmp_path):
    import matplotlib

    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    for name in "images", "labels", "settings":
        (cpu / name).mkdir(parents=True)
    # Or it would download a font.
    shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), cpu / "settings/Arial.ttf")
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
