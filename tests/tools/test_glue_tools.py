"""preprocess, pool_pyramid and paste_masks under torch's tools, which get their definitions."""

import pytest
import torch
from support import Glue, glue_inputs

import torch_dml_ops as dml


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    torch.compiler.reset()  # or the other case's program would serve this one
    compiled = torch.compile(Glue(), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for count in 5, 9:
        args = glue_inputs(count)
        torch.testing.assert_close(compiled(*args), Glue()(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_of_lists(dynamic):
    def detect(photos, boxes):
        batch, placement = dml.preprocess(photos, 16, [0.4, 0.5, 0.6], (0.2, 0.3, 0.4), fit="top_left")
        pooled = dml.pool_pyramid([batch, batch[..., ::2, ::2]], [boxes, boxes], (2, 3), [1, 0.5], mode="max")
        kept = dml.batched_nms(boxes, boxes[:, 0], torch.zeros(len(boxes), dtype=torch.int64), 0.5)
        return pooled, placement.restore(boxes, 1), kept

    torch.compiler.reset()
    photos, rois = glue_inputs()
    args = [photos[0], photos[1, :, 3:, 7:]], rois[:, 1:]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(detect, fullgraph=True, backend="aot_eager", dynamic=dynamic)
        torch.testing.assert_close(compiled(*args), detect(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("save", ["export", "trace", "fx"])
def test_a_saved_program_takes_other_values(save):
    program = {
        "export": lambda: torch.export.export(Glue(), glue_inputs()).module(),
        "trace": lambda: torch.jit.trace(Glue(), glue_inputs()),
        "fx": lambda: torch.fx.symbolic_trace(Glue()),
    }[save]()
    args = glue_inputs()
    torch.testing.assert_close(program(*args), Glue()(*args), rtol=1e-4, atol=1e-4)


def test_vmap_and_forward_mode():
    photos, rois = glue_inputs()
    pair = torch.stack([photos / 255, 1 - photos / 255])
    first, second = (Glue()(each, rois) for each in pair)
    mapped = torch.vmap(Glue(), (0, None))(pair, rois)
    torch.testing.assert_close([each[1] for each in mapped], list(second), rtol=1e-4, atol=1e-4)
    slopes = torch.func.jvp(lambda x: Glue()(x, rois), (pair[0],), (pair[1] - pair[0],))[1]
    torch.testing.assert_close(list(slopes), [b - a for a, b in zip(first, second, strict=True)], rtol=1e-4, atol=1e-4)


def test_gradients_stay_on_directml_under_patch(patched):
    photos, rois = glue_inputs()

    def results(device):
        outputs = Glue()(leaf := (photos / 255).to(device).requires_grad_(), rois.to(device))
        return [each.cpu() for each in (*outputs, *torch.autograd.grad(outputs[2].square().sum(), leaf))]

    torch.testing.assert_close(results(patched), results("cpu"), rtol=1e-4, atol=1e-3)
