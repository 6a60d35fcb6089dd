"""Bad input gets an error that names the argument and the cause."""

import math

import numpy as np
import pytest
import torch
from support import ops

import torch_dml_ops as dml

ROIS = torch.zeros(2, 5)


def indices(x, *shape):
    return torch.zeros(shape, dtype=torch.int32).to(x.device)


CASES = [
    (lambda x: dml.roi_pool(x, torch.zeros(2, 4), 7), r"rois has shape \[2, 4\]\. Pass a \[K, 5\].* a list"),
    (lambda x: dml.roi_pool(x, [ROIS], 7), r"boxes\[0\] must have shape \[L, 4\]"),
    (lambda x: dml.roi_pool(x, [[0, 0, 1, 1]], 7), r"boxes\[0\] must be a tensor"),
    (lambda x: dml.roi_pool(x, ROIS.numpy(), 7), r"boxes\[0\] must be a tensor"),
    (lambda x: dml.roi_pool(x, [], 7), "boxes is an empty list"),
    (lambda x: dml.roi_pool(x[0], ROIS, 7), "input must have 4 dimensions"),
    (lambda x: dml.roi_pool(x.long(), ROIS, 7), "input must have one of the dtypes.*not torch.int64"),
    (lambda x: dml.roi_pool(x, ROIS.bool(), 7), "rois must have one of the dtypes"),
    (lambda x: dml.roi_pool(x, ROIS.to("meta"), 7), "rois is on meta"),
    (lambda x: dml.roi_pool(x.cpu().to_sparse(), ROIS, 7), "input must be a dense tensor"),
    (lambda x: dml.roi_pool(x, ROIS, 0), "output_size must be 1 to 65536"),
    (lambda x: dml.roi_pool(x, ROIS, (7, 2**40)), "output_size must be 1 to 65536"),
    (lambda x: dml.roi_pool(x, ROIS, (7, 7, 7)), r"output_size must be an int or \(height, width\)"),
    (lambda x: dml.roi_pool(x, ROIS, 7, math.nan), "spatial_scale must be finite"),
    (lambda x: dml.roi_pool(x, ROIS, 7, 1e300), "spatial_scale must be finite"),
    (lambda x: dml.roi_pool(torch.zeros(1).expand(1, 1, 2**16, 2**15), ROIS, 7), "a plane of input may have"),
    (lambda x: ops._roi_pool_backward(x, ROIS, indices(x, 2, 3, 4, 4), 1, 4, 4), "grad has shape.*but indices"),
    (lambda x: ops._roi_pool_backward(x, ROIS[:1], indices(x, *x.shape), 1, 4, 4), "rois has 1 rows"),
    (lambda x: ops._roi_pool_backward(x, ROIS, indices(x, *x.shape).long(), 1, 4, 4), "indices must have one of"),
    (lambda x: ops._roi_pool_backward(x, ROIS, indices(x, *x.shape), 1, -4, -4), "cannot be negative"),
    (lambda x: ops._roi_pool_gather(x, ROIS, indices(x, 2, 4, 1, 1)), "input has 3 channels"),
    *[
        (lambda x, scale=scale: ops.resample(x, [2, scale]), "scale of axis 3 must be positive and finite")
        for scale in (0, -1, math.nan, math.inf)
    ],
    (lambda x: ops.resample(x, [0.1, 1]), "axis 2 cannot be empty"),
    (lambda x: ops.resample(x, size=[4, -1]), "axis 3 cannot be empty"),
    (lambda x: ops.resample(x.new_empty(1, 0), size=[4]), "axis 1 cannot be empty"),
    (lambda x: ops.resample(x, [1e308]), r"axis 3 .* the limit is 2\^24"),
    (lambda x: ops.resample(x, size=[2**24 + 1]), r"axis 3 .* the limit is 2\^24"),
    (lambda x: ops.resample(x), "scales or size must cover"),
    (lambda x: ops.resample(x, [1] * 5), "scales or size must cover the last 1 to 4"),
    (lambda x: ops.resample(x, [2], size=[8, 8]), "scales covers 1 axes, but size covers 2"),
    (lambda x: ops.resample(x, [2], "bilinear"), "mode must be one of .*'cubic-antialias'"),
    (lambda x: ops.resample(x, [2], coordinates="edge"), "coordinates must be one of"),
    (lambda x: ops._resample_backward(x, None, "linear", [0], "half_pixel"), "axis 3 cannot be empty"),
    (lambda x: ops._resample_backward(x, [2.0], "linear", [2, 2], "half_pixel"), "scales covers 1 axes"),
    (lambda x: torch.vmap(dml.resample, (0, None))(x, [2] * 4), "must cover the last 1 to 3"),
    (lambda x: dml.Resample(2.0), "scales and size must be sequences"),
    (lambda x: dml.interpolate(x), "either size or scale_factor"),
    (lambda x: dml.interpolate(x, 2, 2.0), "either size or scale_factor"),
    (lambda x: dml.interpolate(x, [2]), "each of input's 2 spatial axes"),
    (lambda x: dml.interpolate(x, 2, mode="trilinear"), "'trilinear' cannot resize an input of 4"),
    (lambda x: dml.interpolate(x, 2, align_corners=True), "align_corners cannot be set"),
    (lambda x: dml.interpolate(x, 2, recompute_scale_factor=True), "needs scale_factor"),
    (lambda x: dml.interpolate(x, None, math.nan, recompute_scale_factor=True), "scale_factor of axis 2"),
    (lambda x: ops.value_scale_2d(x[:, :1], 1, [1, 2, 3]), "bias has 3 values, but input has 1 channel"),
    (lambda x: ops.value_scale_2d(x, 1, []), "bias has 0 values"),
    (lambda x: ops.value_scale_2d(x[0, 0], 1, [1]), r"input must be \[N, C, H, W\] or \[C, H, W\]"),
    (lambda x: dml.value_scale_2d(x, torch.ones(2)), "scale has 2 values, but input has 3"),
    (lambda x: dml.value_scale_2d(x, torch.ones(1, 3)), r"scale must be \[C\] or \[C, 1, 1\]"),
    (lambda x: dml.normalize(x, 0, [1, 0, 1]), "std cannot hold a zero"),
    (lambda x: dml.normalize(x, 0, torch.tensor([1, 0, 1])), "std cannot hold a zero"),
    (lambda x: dml.normalize(x, 0, 1e-60), "std cannot hold a zero"),
    (lambda x: dml.normalize(x, [1, 2], [1, 2, 3]), "mean has 2 value"),
    (lambda x: dml.normalize(x[:, :2], torch.ones(2, 1, 1, 1), 1), r"mean must be \[C\] or .*not \[2, 1, 1, 1\]"),
    (lambda x: dml.normalize(x, 0, np.ones((1, 1, 3))), r"std must be \[C\] or .*not \[1, 1, 3\]"),
    (lambda x: dml.roi_align(x, torch.zeros(2, 4), 7), r"roi_align: rois has shape \[2, 4\]"),
    (lambda x: dml.roi_align(x, [ROIS], 7), r"roi_align: boxes\[0\] must have shape \[L, 4\]"),
    (lambda x: dml.roi_align(x.long(), ROIS, 7), "roi_align: input must have one of the dtypes"),
    (lambda x: dml.roi_align(x, ROIS, (0, 7)), "roi_align: each side of output_size must be 1 to 65536"),
    (lambda x: dml.roi_align(x, ROIS, 7, math.inf), "roi_align: spatial_scale must be finite"),
    (lambda x: dml.roi_align(x, ROIS, 7, 1, 10**9), "sampling_ratio may be at most 1024"),
    (lambda x: ops._roi_align_backward(x, ROIS[:1], 1, 1, 4, 4, 2, True), "rois has 1 rows"),
    (lambda x: ops._roi_align_backward(x, ROIS, 1, 1, -4, 4, 2, True), "cannot be negative"),
    (lambda x: dml.nms(x[0, 0], x[0, 0, :, 0], 0.5), r"boxes must be \[N, 4\].*not \[4, 5\] and \[4\]"),
    (lambda x: dml.nms(x[0, 0].T, x[0, 0, :, 0], 0.5), r"scores \[N\], not \[5, 4\] and \[4\]"),
    (lambda x: dml.nms(x[0, 0].T.long(), x[0, 0, 0], 0.5), "boxes must have one of the dtypes"),
    (lambda x: dml.nms(torch.zeros(1).expand(2**25, 4), torch.zeros(1).expand(2**25), 0.5), r"the limit is 2\^24"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[str(i) for i in range(len(CASES))])
def test_error(our_device, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(2, 3, 4, 5).to(our_device))


def test_an_output_past_all_memory_is_refused():
    with pytest.raises(RuntimeError, match="memory"):
        ops.resample(torch.zeros(1, 1, 2, 2), size=[2**24, 2**24])
