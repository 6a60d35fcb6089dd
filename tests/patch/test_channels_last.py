"""`memory_format`, wherever torch takes it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

LAST, LAST_3D = torch.channels_last, torch.channels_last_3d
CALLS = {
    "to": lambda x, format: x.cpu().to(x.device, memory_format=format),
    "cpu": lambda x, format: x.cpu(memory_format=format),
    "cast": lambda x, format: x.half(memory_format=format).long(),
    "clone": lambda x, format: x[:, 1:].clone(memory_format=format),
    "contiguous": lambda x, format: x.contiguous(memory_format=format)[:, :, 1:].clone(),
    "one channel": lambda x, format: x[:, :1].clone(memory_format=format),
    "no images": lambda x, format: x[:0].clone(memory_format=format),
    "empty": lambda x, format: torch.empty(x.shape, device=x.device, memory_format=format).copy_(x),
    "full_like": lambda x, format: torch.full_like(x, 2, memory_format=format),
    "rand_like": lambda x, format: torch.rand_like(x, memory_format=format),
    "resize_": lambda x, format: x.resize_(x.shape, memory_format=format),
    "resize_as_": lambda x, format: x.resize_as_(x, memory_format=format),
    "preserved": lambda x, format: x.resize_as_(x.clone(memory_format=format), memory_format=torch.preserve_format),
}
LAYERS = [
    *(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 1), nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)),
    *(nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval(), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(5)),
    *(nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
    *(nn.PixelShuffle(2), nn.ReflectionPad2d(1), nn.PReLU(4), nn.GELU(), nn.Softmax(1), nn.Dropout(), nn.Flatten()),
]


@pytest.mark.parametrize(("format", "shape"), [(LAST, (2, 4, 6, 5)), (LAST_3D, (2, 4, 3, 2, 5))], ids=["2d", "3d"])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_strides_are_the_cpus(patched, name, format, shape):
    def made(device):
        torch.manual_seed(0)
        y = CALLS[name]((torch.randn(shape) * 9).to(device), format)
        return y.tolist(), y.stride(), y.is_contiguous(memory_format=format)

    assert made(patched) == made("cpu")


def test_a_wrong_rank_is_named(patched):
    with pytest.raises(RuntimeError, match="required rank 4"):
        torch.ones(2, 3).to(patched).contiguous(memory_format=LAST)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_training_step(patched, layer):
    def step(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), copy.deepcopy(layer)).to(device, memory_format=LAST)
        x = torch.randn(2, 3, 6, 5).to(device, memory_format=LAST).requires_grad_()
        (y := model(x)).backward(torch.randn(y.shape).to(device))
        torch.optim.SGD(model.parameters(), 0.1, 0.9).step()
        assert model[0].weight.is_contiguous(memory_format=LAST)
        return y.cpu(), x.grad.cpu(), model.cpu().state_dict()

    torch.testing.assert_close(step(patched), step("cpu"), rtol=1e-4, atol=1e-4)


LAYERS = {
    "conv2d": lambda x: F.conv2d(x, x[:, :, :2, :2].contiguous()),
    "conv2d's weight": lambda x: F.conv2d(x.contiguous(), x, padding=1),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x, x.transpose(0, 1).contiguous()),
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, *x[0, :, :2, 0].abs().t().contiguous()),
    "group_norm": lambda x: F.group_norm(x, 2),
    "reflect": lambda x: F.pad(x, [1] * 4, "reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last), 2),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2),
    "abs": torch.abs,
    "isnan": torch.isnan,
    "an empty out": lambda x: torch.exp(x, out=x.new_empty(0)),
    "where": lambda x: torch.where(x > 0, x, 1),
    "through the CPU": torch.lgamma,
}


@pytest.mark.filterwarnings("ignore:torch_dml_ops.*lgamma goes through the CPU")
@pytest.mark.parametrize("call", LAYERS.values(), ids=LAYERS)
def test_a_result_has_the_cpus_strides(patched, call):
    x = torch.randn(2, 4, 6, 5).contiguous(memory_format=torch.channels_last)
    for _ in range(3):
        torch.testing.assert_close(call(x.to(patched)).cpu(), call(x), check_stride=True, atol=1e-4, rtol=1e-4)
