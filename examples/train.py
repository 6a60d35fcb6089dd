"""Train a small Fast R-CNN on generated shapes, beside the same model on torchvision's and torch's CPU operators."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from devices import add_device_option, choose_device
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import torch_dml_ops as dml

SIDE, RESIZED, STRIDE, BINS = 48, 64, 4, 5
IMAGES, BOXES_PER_IMAGE = 4, 8
CLASSES = ["background", "square", "disc", "cross"]
MEAN, STD = [0.3, 0.3, 0.3], [0.25, 0.3, 0.35]
PARTS, STEPS_BETWEEN_SAVES = ["model", "optimizer", "schedule", "scaler"], 20


def make_batch(generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Images of one shape each; proposals; and for each proposal its class and its offsets to the shape."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    kinds = torch.randint(1, len(CLASSES), (IMAGES,), generator=generator)
    radius = 7 + 5 * uniform(IMAGES, 1)
    centre = radius + uniform(IMAGES, 2) * (SIDE - 2 * radius)
    dx, dy = (((torch.arange(SIDE) - centre[:, i, None]) / radius).abs() for i in (0, 1))
    dx, dy = dx[:, None], dy[:, :, None]
    square = dx.maximum(dy) < 1
    masks = torch.stack([square, dx.hypot(dy) < 1, square & (dx.minimum(dy) < 0.3)])[kinds - 1, range(IMAGES)]
    images = 0.3 * uniform(IMAGES, 3, SIDE, SIDE) + masks[:, None] * (0.3 + 0.4 * uniform(IMAGES, 3, 1, 1))

    owner = torch.arange(IMAGES).repeat_interleave(BOXES_PER_IMAGE)
    truth = torch.cat([centre - radius, centre + radius], 1)[owner]
    missed = torch.arange(len(owner)) % 4 == 0
    boxes = truth + (uniform(len(owner), 4) - 0.5) * 6
    boxes += missed[:, None] * (SIDE / 2 - centre[owner]).sign().repeat(1, 2) * SIDE / 3
    return images, torch.cat([owner[:, None], boxes], 1), kinds[owner] * ~missed, (truth - boxes) / 6


class FastRCNN(nn.Module):
    def __init__(self, ours: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.normalize = dml.normalize if ours else torchvision.transforms.functional.normalize
        self.interpolate = dml.interpolate if ours else F.interpolate
        self.pool = (dml.RoIPool if ours else torchvision.ops.RoIPool)(BINS, 2 * RESIZED / SIDE / STRIDE)
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU())
        self.hidden = nn.Linear(16 * BINS**2, 64)
        self.classifier, self.regressor = nn.Linear(64, len(CLASSES)), nn.Linear(64, 4)

    def forward(self, images: Tensor, rois: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
        """The loss."""
        images = self.interpolate(self.normalize(images, MEAN, STD), RESIZED, mode="bilinear")
        features = self.interpolate(self.backbone(images), scale_factor=2.0, mode="bilinear")
        hidden = self.hidden(self.pool(features, rois).flatten(1)).relu()
        misses = (self.regressor(hidden) - offsets) * (labels > 0).float()[:, None]
        return F.cross_entropy(self.classifier(hidden), labels) + (misses * misses).mean()


class Run:
    """A training run, with all that it needs to go on from where it stopped."""

    def __init__(self, ours: bool, device: torch.device, steps: int, amp: bool = False) -> None:
        self.name, self.device, self.amp = "torch_dml_ops" if ours else "torchvision", device, amp
        self.model, self.generator = FastRCNN(ours).to(device), torch.Generator().manual_seed(1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2**10, enabled=amp)
        self.settings, self.losses = f"--steps {steps}{' --amp' * amp}", []

    def step(self) -> None:
        with torch.autocast(self.device.type, torch.float16, enabled=self.amp):
            loss = self.model(*(tensor.to(self.device) for tensor in make_batch(self.generator)))
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.losses.append(loss.item())

    def train(self, until: int, checkpoint: Path | None = None) -> None:
        for done in (progress := trange(len(self.losses) + 1, until + 1, desc=f"{self.name:13}")):
            self.step()
            progress.set_postfix(loss=f"{self.losses[-1]:.3f}", refresh=False)
            if checkpoint and (done % STEPS_BETWEEN_SAVES == 0 or done == until):
                self.save(checkpoint)

    def save(self, path: Path) -> None:
        state = {name: getattr(self, name).state_dict() for name in PARTS}
        state |= {"generator": self.generator.get_state(), "losses": self.losses, "settings": self.settings}
        torch.save(state, unfinished := path.with_name(f"{path.name}.part"))
        unfinished.replace(path)  # so Ctrl-C cannot leave half a file

    def load(self, path: Path) -> None:
        state = torch.load(path, map_location="cpu", weights_only=True)
        if state["settings"] != self.settings:
            raise ValueError(f"it was made with {state['settings']}")
        for name in PARTS:
            getattr(self, name).load_state_dict(state[name])
        self.generator.set_state(state["generator"])
        self.losses = state["losses"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--amp", action="store_true", help="use mixed precision")
    parser.add_argument("--checkpoint", type=Path, help="save to this file, and resume from it if it exists")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="stop early, to be resumed from the checkpoint")
    parser.add_argument("--output", type=Path, default=Path("loss.png"))
    add_device_option(parser)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.stop_at is not None and not (args.checkpoint and 0 < args.stop_at < args.steps):
        parser.error("--stop-at needs --checkpoint, and a step before the last")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {args.checkpoint.parent}")

    # A GPU may add gradients in any order, and a resumed run should match an unbroken one.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # it would cost a dispatch for each new tensor
    with dml.patch():
        ours = Run(True, choose_device(args.device), args.steps, args.amp)
        if args.checkpoint and args.checkpoint.exists():
            try:
                ours.load(args.checkpoint)
            except Exception as error:  # it can be any file
                parser.error(f"cannot resume from {args.checkpoint}: {error!r}")
            print(f"Resuming after step {len(ours.losses)}")
        ours.train(args.stop_at or args.steps, args.checkpoint)
    if args.stop_at:
        print(f"Stopped after step {len(ours.losses)}")
        return
    theirs = Run(False, torch.device("cpu"), args.steps)
    theirs.train(args.steps)

    runs = {run.name: run.losses for run in (ours, theirs)}
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(runs.items(), ("-", ":"), strict=True):
        axes.semilogy(losses, style, label=name, linewidth=1)
        first, last = " ".join(f"{loss:.6f}" for loss in losses[:5]), torch.tensor(losses[-50:]).mean()
        print(f"{name:13} first losses: {first}; mean of the last 50: {last:.4f}")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    figure.savefig(args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
