"""torchvision's v2 transforms on device images, boxes and masks. A trip through the CPU is an error here."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

LINEAR = v2.InterpolationMode.BILINEAR
ON_SAMPLES = [
    *(v2.Resize((13, 30)), v2.Resize(15, antialias=False), v2.RandomResizedCrop(12), v2.ScaleJitter((30, 30))),
    *(v2.Pad(3), v2.RandomCrop(16, 2), v2.CenterCrop(30), v2.RandomIoUCrop(), v2.RandomZoomOut(p=1)),
    *(v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.RandomRotation(30, expand=True)),
    *(v2.RandomAffine(20, (0.1, 0.1), interpolation=LINEAR), v2.RandomAffine(20, fill=1)),
    *(v2.RandomPerspective(p=1), v2.ElasticTransform(sigma=2.0), v2.ColorJitter(0.3, 0.3, 0.3, 0.1)),
    *(v2.RandomPhotometricDistort(p=1), v2.Grayscale(3), v2.GaussianBlur(3), v2.RandomInvert(1)),
    *(v2.RandomPosterize(3, 1), v2.RandomSolarize(0.5, 1), v2.RandomAdjustSharpness(2, 1)),
    *(
        v2.RandomAutocontrast(1),
        v2.RandomEqualize(1),
        v2.ToDtype({tv_tensors.Image: torch.uint8, "others": None}, True),
    ),
    v2.Compose([v2.ToDtype(torch.float32, True), v2.GaussianNoise(), v2.Normalize([0.5] * 3, [0.2] * 3)]),
    *(v2.SanitizeBoundingBoxes(9), v2.ClampBoundingBoxes(), v2.ConvertBoundingBoxFormat("CXCYWH")),
]
ON_IMAGES = [v2.RandomErasing(1, value="random"), v2.AutoAugment(), v2.RandAugment(), v2.TenCrop(8)]
ON_IMAGES += [v2.Pad(3, padding_mode=mode) for mode in ("edge", "reflect", "symmetric")]


def sample(device, dtype):
    image = torch.randint(256, (3, 20, 24), dtype=torch.uint8)
    boxes = torch.tensor([[2, 3, 15, 14], [8, 1, 20, 9]], dtype=dtype if dtype.is_floating_point else None)
    return {
        "image": tv_tensors.Image((image / 255 if dtype.is_floating_point else image).to(device)),
        "boxes": tv_tensors.BoundingBoxes(boxes.to(device), format="XYXY", canvas_size=(20, 24)),
        "masks": tv_tensors.Mask((image[:2] // 128).to(device)),
        "labels": torch.tensor([1, 2]).to(device),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("transform", ON_SAMPLES + ON_IMAGES, ids=lambda each: type(each).__name__)
def test_a_transform_gives_the_cpus_result(patched, transform, dtype):
    def transformed(device):
        torch.manual_seed(0)
        inputs = sample(device, dtype)
        return tree_leaves(transform(inputs["image"] if transform in ON_IMAGES else inputs))

    for found, expected in zip(transformed(patched), transformed("cpu"), strict=True):
        assert (type(found), found.device, vars(found)) == (type(expected), patched, vars(expected))
        # torchvision resizes bytes in fixed point on the CPU, and in floats on any GPU.
        is_rounded = isinstance(expected, tv_tensors.Image) and expected.dtype is torch.uint8
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1 if is_rounded else 1e-4)
