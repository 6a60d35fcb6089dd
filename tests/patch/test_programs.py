"""The one-line programs of programs.txt. Each is statements and then an expression, and stands for a kind of fault.

Both devices give the same values, dtypes and shapes, or both raise. After `# stays` it reads back at most 256 bytes,
after `# exact` there is no rounding, and after `# may raise` an exception that names DirectML will do.
"""

import ast
import math
import os
from pathlib import Path

import pytest
import torch
from support import reloaded, run_python
from torch import nn
from torch.utils._pytree import tree_map_only
from torchvision import tv_tensors
from torchvision.transforms import v2

pytestmark = pytest.mark.filterwarnings("ignore:torch_dml_ops.*through the CPU")
LINES = [
    line for line in Path(__file__).with_name("programs.txt").read_text().splitlines() if line[:1] not in ("", "#")
]


def grad(function, *inputs):
    """The output, and the gradients of the inputs and of a module's parameters."""
    leaves = [x.requires_grad_() for x in inputs]
    parameters = list(function.to(inputs[0].device).parameters()) if isinstance(function, nn.Module) else []
    output = function(*leaves)
    output = output[0] if isinstance(output, tuple) else output
    weights = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    return output, torch.autograd.grad(output, leaves + parameters, weights)


def evaluate(line, d):
    names = {"torch": torch, "nn": nn, "F": nn.functional, "tv": tv_tensors, "v2": v2, "grad": grad, "d": d}
    names |= {"nan": math.nan, "inf": math.inf, "f16": torch.float16, "f64": torch.float64, "reloaded": reloaded}
    names["T"] = lambda values, dtype=None: torch.tensor(values, dtype=dtype).to(d)
    names["R"] = lambda *shape: torch.randn(shape).to(d)
    *statements, last = ast.parse(line.replace("\\n", "\n")).body
    torch.manual_seed(0)
    exec(compile(ast.Module(statements, []), "program", "exec"), names)
    return eval(compile(ast.Expression(last.value), "program", "eval"), names)


@pytest.fixture(autouse=True)
def restore_settings():
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("line", LINES, ids=range(len(LINES)))
def test_program(patched, line):
    try:
        expected = evaluate(line, torch.device("cpu"))
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error)):
            evaluate(line, patched)
        return
    if "# may raise" in line:
        with pytest.raises(NotImplementedError, match=r"DirectML has no torch\.(complex64|bfloat16)"):
            evaluate(line, patched)
        return
    found = tree_map_only(torch.Tensor, torch.Tensor.cpu, evaluate(line, patched))
    close = 0 if "# exact" in line else 2e-2 if "f16" in line else 1e-4
    torch.testing.assert_close(found, expected, rtol=close, atol=close, equal_nan=True)


@pytest.mark.parametrize("line", [line for line in LINES if "# stays" in line], ids=lambda line: LINES.index(line))
def test_program_stays(patched, counters, line):
    assert counters(lambda: evaluate(line, patched))["read_back"] <= 256


@pytest.mark.slow
def test_without_float64(counters):
    """As on Intel's GPUs."""
    code = """
        import sys, pytest, torch_directml
        assert not torch_directml.has_float64_support(0)
        sys.exit(pytest.main(sys.argv[1:]))
    """
    files = __file__, *(Path(__file__).with_name(f"test_{name}.py") for name in ("layers", "autocast"))
    options = "-qx", "-p", "no:cacheprovider", "-m", "not slow", *files
    done = run_python(*options, code=code, env=os.environ | {"SOFTGPU_NO_FLOAT64": "1"})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
