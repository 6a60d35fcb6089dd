"""The three operators, called through torch.ops."""

import torch

import torch_dml_ops  # noqa: F401  (registers torch.ops.dml)

image = torch.randint(256, (1, 3, 120, 160), dtype=torch.uint8)
scaled = torch.ops.dml.value_scale_2d(image, 1 / 255, [-0.485, -0.456, -0.406])
resized = torch.ops.dml.resample(scaled, [2, 2], "linear")
boxes = torch.tensor([[0, 10, 10, 90, 70], [0, 40, 20, 150, 110.0]])  # image, x1, y1, x2, y2
print(torch.ops.dml.roi_pool(resized, boxes, 2.0, 7, 7).shape)
