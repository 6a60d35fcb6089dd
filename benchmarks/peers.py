"""The same work in other libraries, each set up to be as fast as it can be.

ONNX Runtime and OpenVINO recycle their output memory, so unlike torch they never pay for page faults.
"""

import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from timing import Candidates
from torch import Tensor
from torchvision.transforms.v2.functional import normalize
from workloads import Attention, DeformConv, Nms, Resample, RoiAlign, RoiPool, ValueScale, Workload

Node = tuple[str, list[str], str, dict[str, Any]]  # operator, inputs, output, attributes


def onnx_model(nodes: list[Node], inputs: dict[str, Tensor], constants: dict[str, Any], opset: int = 18) -> bytes:
    from onnx import helper, numpy_helper

    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    graph = helper.make_graph(
        [helper.make_node(op, sources, [output], **attributes) for op, sources, output, attributes in nodes],
        "peer",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9).SerializeToString()


def onnx_runtime(nodes: list[Node], inputs: dict[str, Tensor], constants: dict[str, Any]) -> Callable[[], Any]:
    return in_onnx_runtime(onnx_model(nodes, inputs, constants), *inputs.values())


def in_onnx_runtime(model: bytes, *inputs: Tensor) -> Callable[[], Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def openvino(build: Callable[..., Any] | bytes, *inputs: Tensor) -> Callable[[], Any]:
    """From a function that builds the graph, or from an ONNX model."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # its converter would load a telemetry package
    import openvino as ov

    parameters = [ov.opset13.parameter(list(tensor.shape), np.float32) for tensor in inputs]
    config = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    model = (
        ov.Core().read_model(build)
        if isinstance(build, bytes)
        else ov.Model([build(ov.opset13, *parameters)], parameters)
    )
    request = ov.Core().compile_model(model, "CPU", config).create_infer_request()
    for index, tensor in enumerate(inputs):
        request.set_input_tensor(index, ov.Tensor(tensor.numpy(), shared_memory=True))
    return lambda: request.infer(share_outputs=True)[0]


def opencv(work: Resample) -> Callable[[], Any]:
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    interpolation = cv2.INTER_NEAREST if work.mode == "nearest" else cv2.INTER_LINEAR
    planes = work.inputs[0].flatten(0, 1).numpy()

    def resize() -> np.ndarray:
        output = np.empty((*work.shape[:2], *work.size), np.float32)
        for source, target in zip(planes, output.reshape(-1, *work.size), strict=True):
            cv2.resize(source, work.size[::-1], dst=target, interpolation=interpolation)
        return output

    return resize


def roi_pool_peers(work: RoiPool) -> Candidates:
    (x, rois), bins, scale = work.inputs, [work.bins] * 2, 1 / work.stride
    node = "MaxRoiPool", ["x", "rois"], "y", {"pooled_shape": bins, "spatial_scale": scale}
    return {
        "ONNX Runtime": onnx_runtime([node], {"x": x, "rois": rois}, {}),
        "OpenVINO": openvino(lambda ops, *inputs: ops.roi_pooling(*inputs, bins, scale, "max"), x, rois),
    }


def roi_align_peers(work: RoiAlign) -> Candidates:
    (x, rois), ratio, scale = work.inputs, max(work.ratio, 0), 1 / work.stride
    boxes, images = rois[:, 1:].contiguous(), rois[:, 0].long().numpy()
    options = {"output_height": work.bins, "output_width": work.bins, "sampling_ratio": ratio, "spatial_scale": scale}
    options["coordinate_transformation_mode"] = "half_pixel" if work.aligned else "output_half_pixel"
    node = "RoiAlign", ["x", "boxes", "images"], "y", options
    rest = images, work.bins, work.bins, ratio, scale, "avg", "half_pixel_for_nn" if work.aligned else "asymmetric"
    return {
        "ONNX Runtime": onnx_runtime([node], {"x": x, "boxes": boxes}, {"images": images}),
        "OpenVINO": openvino(lambda ops, *inputs: ops.roi_align(*inputs, *rest), x, boxes),
    }


def nms_peers(work: Nms) -> Candidates:
    inputs = {"boxes": work.inputs[0][None], "scores": work.inputs[1][None, None]}
    limits = {"most": np.array(work.boxes), "threshold": np.array(work.threshold, np.float32)}

    def build(ops: Any, *inputs: Any) -> Any:
        return ops.non_max_suppression(*inputs, *limits.values(), sort_result_descending=False).output(0)

    peers = {
        "ONNX Runtime": onnx_runtime([("NonMaxSuppression", [*inputs, *limits], "y", {})], inputs, limits),
        "OpenVINO": openvino(build, *inputs.values()),
    }
    return {name: lambda call=call: call()[:, 2] for name, call in peers.items()}


def resample_peers(work: Resample) -> Candidates:
    (x,), nearest = work.inputs, work.mode == "nearest"
    rule = {"coordinate_transformation_mode": "asymmetric" if nearest else "half_pixel", "nearest_mode": "floor"}
    options = {"mode": work.mode.removeprefix("bi"), **rule}
    options |= {"antialias": 1, "cubic_coeff_a": -0.5, "exclude_outside": 1} if work.antialias else {}
    node = "Resize", ["x", "", "", "sizes"], "y", options
    peers = {"ONNX Runtime": onnx_runtime([node], {"x": x}, {"sizes": np.array([*work.shape[:2], *work.size])})}
    if work.antialias:
        return peers
    size, axes, mode = np.array(work.size), np.array([2, 3]), "nearest" if nearest else "linear_onnx"
    return peers | {
        "OpenVINO": openvino(lambda ops, input: ops.interpolate(input, size, mode, "sizes", axes=axes, **rule), x),
        "OpenCV": opencv(work),
    }


def value_scale_peers(work: ValueScale) -> Candidates:
    (x, bias), scale = work.inputs, torch.tensor(work.scale)
    mean, std, cast = [-value / work.scale for value in work.bias], [1 / work.scale] * 3, x.dtype == torch.uint8
    nodes: list[Node] = [("Cast", ["x"], "f", {"to": 1})] if cast else []
    nodes += [("Mul", ["f" if cast else "x", "scale"], "m", {}), ("Add", ["m", "bias"], "y", {})]
    return {
        "torch mul, add": lambda: x * work.scale + bias,
        "torch addcmul": lambda: torch.addcmul(bias, x, scale),
        "torchvision": lambda: normalize(x.float(), mean, std, inplace=cast),
        "ONNX Runtime": onnx_runtime(nodes, {"x": x}, {"scale": scale.numpy(), "bias": bias.numpy()}),
    }


def attention_peers(work: Attention) -> Candidates:
    module = torch.nn.Module()
    module.forward = work.stock
    torch.onnx.export(module, work.inputs, file := io.BytesIO(), opset_version=17, dynamo=False)
    return {
        "ONNX Runtime": in_onnx_runtime(file.getvalue(), *work.inputs),
        "OpenVINO": openvino(file.getvalue(), *work.inputs),
    }


def deform_conv_peers(work: DeformConv) -> Candidates:
    x, offset, weight, mask = work.inputs
    options = {"pads": [1] * 4, "kernel_shape": [3, 3], "group": work.groups, "offset_group": work.offset_groups}
    node = "DeformConv", ["x", "weight", "offset", "bias", "mask"], "y", options
    constants = {"weight": weight.numpy(), "bias": np.zeros(len(weight), np.float32)}
    model = onnx_model([node], {"x": x, "offset": offset, "mask": mask}, constants, opset=19)
    return {"ONNX Runtime": in_onnx_runtime(model, x, offset, mask), "OpenVINO": openvino(model, x, offset, mask)}


def other_libraries(work: Workload) -> Candidates:
    peers: dict[type, Callable[[Any], Candidates]] = {
        RoiPool: roi_pool_peers,
        RoiAlign: roi_align_peers,
        Nms: nms_peers,
        Resample: resample_peers,
        ValueScale: value_scale_peers,
        Attention: attention_peers,
        DeformConv: deform_conv_peers,
    }
    return peers[type(work)](work) if work.has_other_peers else {}
