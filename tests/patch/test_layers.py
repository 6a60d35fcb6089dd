"""The layers of torch.nn give the CPU's outputs and gradients. A trip through the CPU would warn, and so fail."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_dml_ops._check.agreement import difference, on_host

ACTIVATIONS = [
    *(nn.ELU(), nn.Hardshrink(), nn.Hardsigmoid(), nn.Hardtanh(), nn.Hardswish(), nn.LeakyReLU(), nn.LogSigmoid()),
    *(nn.PReLU(4), nn.ReLU(), nn.ReLU6(), nn.RReLU().eval(), nn.SELU(), nn.CELU(), nn.GELU(), nn.Sigmoid(), nn.SiLU()),
    *(nn.Mish(), nn.Softplus(), nn.Softshrink(), nn.Softsign(), nn.Tanh(), nn.Tanhshrink(), nn.Threshold(0.1, 2)),
    *(nn.GLU(1), nn.Softmin(1), nn.Softmax(1), nn.Softmax2d(), nn.LogSoftmax(1)),
]
ON_IMAGES = [
    *(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect")),
    *(nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval(), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm([6, 6])),
    *(nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.Unfold(2), nn.AdaptiveMaxPool2d(1), nn.MaxPool2d(2, dilation=2)),
    *(nn.Dropout(), nn.Dropout2d(), nn.ReplicationPad2d(1), nn.CircularPad2d(1)),
]
SCORES, CLASSES, SIGNS = (
    torch.linspace(-2, 2, 20).cos().view(5, 4) * 2,
    torch.tensor([0, 3, 1, 1, 2]),
    [1.0, -1, 1, 1, -1],
)
SHARES = SCORES.flip(1).softmax(1)
LOSSES = [
    *((loss(), SHARES) for loss in (nn.L1Loss, nn.MSELoss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCEWithLogitsLoss)),
    *((loss(), SHARES) for loss in (nn.PoissonNLLLoss, nn.MultiLabelSoftMarginLoss, nn.CrossEntropyLoss)),
    *((loss(), CLASSES) for loss in (nn.NLLLoss, nn.CrossEntropyLoss)),
    *((loss(), SCORES.flip(0).sign()) for loss in (nn.SoftMarginLoss, nn.HingeEmbeddingLoss)),
    (nn.CrossEntropyLoss(SHARES[0], label_smoothing=0.1), CLASSES),
    (nn.KLDivLoss(reduction="batchmean"), SHARES),
    (nn.GaussianNLLLoss(), SHARES, SHARES),
    (nn.MarginRankingLoss(), SHARES, SCORES.flip(0).sign()),
    (nn.CosineEmbeddingLoss(), SHARES, torch.tensor(SIGNS)),
    (nn.TripletMarginLoss(), SHARES, SCORES.flip(0)),
]


def name_of(layer):
    return type(layer[0] if isinstance(layer, tuple) else layer).__name__


def assert_as_on_cpu(device, layer, x, *others):
    def run(device):
        torch.manual_seed(0)
        moved, leaf = copy.deepcopy(layer).to(device), x.to(device, copy=True).requires_grad_(torch.is_grad_enabled())
        outputs = tree_leaves(moved(leaf, *tree_map_only(torch.Tensor, lambda each: each.to(device), others)))
        if not torch.is_grad_enabled():
            return on_host(outputs)
        weights = [torch.linspace(-1, 2, each.numel()).view(each.shape).to(each) for each in outputs]
        return on_host(
            [*outputs, *torch.autograd.grad(outputs, [leaf, *moved.parameters()], weights), *moved.buffers()]
        )

    assert not difference(run(device), run("cpu"), typical=torch.max)


@pytest.mark.parametrize("layer", ACTIVATIONS + ON_IMAGES, ids=name_of)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["plain", "channels_last"])
def test_on_images(patched, layer, layout):
    assert_as_on_cpu(patched, layer, torch.randn(2, 4, 6, 6).contiguous(memory_format=layout) * 2)


@pytest.mark.parametrize("layer", ACTIVATIONS, ids=name_of)
def test_in_float16(patched, layer):
    assert_as_on_cpu(patched, copy.deepcopy(layer).half(), torch.randn(2, 4, 6, 6).half())


@pytest.mark.parametrize("loss", LOSSES, ids=name_of)
def test_loss(patched, loss):
    assert_as_on_cpu(patched, loss[0], SCORES, *loss[1:])


def test_loss_of_probabilities(patched):
    assert_as_on_cpu(patched, nn.BCELoss(), SCORES.sigmoid(), SHARES)


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [False, True])
def test_recurrent(patched, kind, bias):
    assert_as_on_cpu(patched, kind(3, 4, 2, bias=bias, bidirectional=True), torch.randn(3, 2, 3))


@pytest.mark.parametrize("layer", [nn.Conv3d(2, 4, 2), nn.ConvTranspose3d(2, 2, 2, 2)], ids=name_of)
def test_volumes_go_through_the_cpu(patched, layer):
    with pytest.warns(RuntimeWarning, match="convolution.* through the CPU.*one or two axes"):
        assert_as_on_cpu(patched, layer, torch.randn(2, 2, 3, 4, 4))


@pytest.mark.parametrize("training", [False, True])
def test_transformer_layer(patched, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).train(training)
    with torch.set_grad_enabled(training):
        assert_as_on_cpu(patched, layer, torch.randn(2, 5, 8), None, torch.arange(5) > torch.tensor([[2], [4]]))


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(4, 2, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.LayerNorm(6)], ids=name_of
)
def test_nan_spreads_as_on_the_cpu(patched, layer):
    x = torch.randn(2, 4, 6, 6)
    x[1, 2, 3, 3] = math.nan
    with torch.no_grad():
        assert_as_on_cpu(patched, layer, x)


def test_relu_keeps_nan_in_one_dispatch(patched, counters):
    x = torch.tensor([math.nan, -1, 2]).to(patched)
    assert not difference(on_host(x.relu()), [x.cpu().relu()])
    assert counters(x.relu) == {"dispatches": 1, "uploaded": 0, "read_back": 0, "waits": 0}
