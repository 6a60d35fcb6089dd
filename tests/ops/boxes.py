"""Boxes for the tests of roi_pool and roi_align."""

import math

import torch

NAN, INF = math.nan, math.inf


def random_boxes(kind, count, shape, scale, seed):
    generator = torch.Generator().manual_seed(seed)
    extent = torch.tensor([shape[3], shape[2]] * 2) / abs(scale)
    corners = torch.rand(count, 4, generator=generator) * extent
    if kind != "inverted":
        corners = corners.view(-1, 2, 2).sort(1).values.view(-1, 4)
    if kind == "small":
        corners[:, 2:] = corners[:, :2] + (corners[:, 2:] - corners[:, :2]) / 4
    if kind == "outside":
        corners = corners * 3 - extent
    if kind == "integer":
        corners = corners.round()
    if kind == "halves":
        corners = (corners * 2 * scale - 3).round() / 2 / scale
    if kind == "huge":
        sizes = 2 ** (torch.rand(count, 4, generator=generator) * 28.9) / abs(scale)
        corners = sizes * torch.tensor([-1, -1, 1, 1]) * (torch.rand(count, 4, generator=generator) < 0.7)
    return torch.cat([torch.randint(shape[0], (count, 1), generator=generator), corners], 1)


KINDS = ["fractional", "small", "integer", "halves", "inverted", "outside", "huge"]


BAD_BOXES = [
    (1, 0, 0, 1, 1),
    (-1, 0, 0, 1, 1),
    (NAN, 0, 0, 1, 1),
    (0, NAN, 0, 1, 1),
    (0, 0, -INF, 1, 1),
    (0, 0, 0, 3e9, 1),
    (0, 0, 0, 1, INF),
]
