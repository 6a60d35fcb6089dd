"""Inputs and helpers that several test files share."""

import io
import subprocess
import sys
import textwrap
import zipfile
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

import torch_dml_ops as dml
from torch_dml_ops._samples import samples

ROOT = Path(__file__).resolve().parent.parent
ops = torch.ops.dml
seeds = st.integers(0, 2**31)
LAYOUTS = ["contiguous", "channels_last", "transposed", "sliced", "expanded"]
layouts = st.sampled_from(LAYOUTS)
Scratch = namedtuple("Scratch", "peak kept")
SAMPLES = samples()
OPERATORS = {name[5:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("dml::")}
DIFFERENTIABLE = [sample for sample in SAMPLES if "nms" not in sample.name]


def for_each(samples):
    return pytest.mark.parametrize("sample", samples, ids=lambda sample: sample.name)


def programs_of(*shaders):
    """The names of all their variants."""
    folder = Path(dml.__file__).parent / "_directml/shaders"
    return {each.name for name in shaders for each in zipfile.Path(folder / f"{name}.zip").iterdir()}


def is_directml(device):
    return device.type == "privateuseone"


def float_dtypes(device):
    everywhere = [torch.float32, torch.float16]
    return everywhere if is_directml(device) else [*everywhere, torch.float64, torch.bfloat16]


def wide(tensor):
    """In the dtype that the oracle computes in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def ramp(width, device="cpu"):
    return torch.arange(float(width)).view(1, 1, 1, width).to(device)


def random_values(shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.uint8:
        return torch.randint(256, shape, generator=generator, dtype=dtype)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def laid_out(values, layout, device):
    """(values on the device with other strides, the same values on the CPU). `expanded` repeats the first column."""
    if not values.numel():
        return values.to(device), values
    if layout == "channels_last" and values.dim() >= 3:
        return values.movedim(1, -1).contiguous().to(device).movedim(-1, 1), values
    if layout == "transposed" and values.dim() >= 2:
        return values.mT.contiguous().to(device).mT, values
    if layout == "sliced":
        return torch.stack([values.flip(0), values], -1).to(device)[..., 1], values
    if layout == "expanded":
        column = values[..., :1].contiguous()
        return column.to(device).expand(values.shape), column.expand(values.shape).contiguous()
    return values.to(device), values


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def assert_rounded(actual, expected, dtype, atol):
    """`actual` is `expected` rounded to dtype, but for an error of `atol` before the rounding."""
    assert actual.dtype == dtype
    rtol, atol = (torch.finfo(dtype).eps, atol) if dtype.is_floating_point else (0, atol + 0.5)
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=rtol, atol=atol)


def reloaded(value, zipped=True, **options):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), **{"weights_only": True} | options)


def python_entered(call):
    """The result of call(), and the code of each Python function that it entered, its own included."""
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code) if event == "call" else None)
    try:
        return call(), entered
    finally:
        sys.setprofile(None)


def run_python(*args, code=None, **options):
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, stdin=subprocess.DEVNULL, **options)


def scratch_megabytes(setup, call, threads=1):
    """In a new process: the peak memory that `call` takes beyond the tensors that it gives, and what it then keeps."""
    done = run_python(
        code=f"""
        import pathlib, re, torch, torchvision, torch_dml_ops as dml
        from torch.utils._pytree import tree_leaves
        def megabytes(field):
            return int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1024
        torch.set_num_threads({threads})
        dml.resample(torch.ones(1), [2])  # the first call imports parts of torch
        {setup}
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before, results = megabytes("VmRSS"), sum(each.nbytes for each in tree_leaves({call})) / 2**20
        print(megabytes("VmHWM") - before - results, megabytes("VmRSS") - before)
        """
    )
    assert done.returncode == 0, done.stderr
    return Scratch(*map(float, done.stdout.split()))


class Detector(torch.nn.Module):
    """Every public function and module of 0.1.0, once. Stored files name this class."""

    def __init__(self):
        super().__init__()
        self.scale = dml.ValueScale2d([1.0, 2.0, 3.0], [0.1, 0.2, 0.3], learnable=True)
        self.enlarge = dml.Resample([2, 2], "linear")
        self.pool = dml.RoIPool((2, 3), 0.5)

    def forward(self, images, rois):
        x = self.enlarge(self.scale(dml.normalize(images, [0.4, 0.5, 0.6], [0.2, 0.3, 0.4])))
        x = dml.interpolate(x, images.shape[-2:], mode="bilinear", align_corners=True)
        return self.pool(dml.value_scale_2d(x, 0.5, 1.0), rois)


def detector_inputs(boxes=5, side=12):
    corners = (torch.rand(boxes, 2, 2) * side * 2).sort(1).values.flatten(1)
    return torch.rand(2, 3, side, side), torch.cat([torch.randint(2, (boxes, 1)), corners], 1)


class Glue(torch.nn.Module):
    """The functions of 0.4.0 that are built from the operators. Stored files name this class."""

    def forward(self, photos, rois):
        batch = dml.preprocess(photos, (24, 24), 0.5, 0.25, fit="center", fill=1.0, reverse_channels=True)[0]
        pooled = dml.pool_pyramid([batch, batch[..., ::2, ::2]], rois, 4, [1, 0.5], canonical_size=8, canonical_level=1)
        return batch, pooled, dml.paste_masks(pooled[:, :1], rois[:, 1:], (24, 20))


def glue_inputs(boxes=5):
    return torch.randint(256, (2, 3, 20, 30), dtype=torch.uint8), detector_inputs(boxes)[1]
