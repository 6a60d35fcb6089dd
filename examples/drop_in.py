"""roi_pool in place of torchvision's, on Faster R-CNN's shapes. It downloads nothing."""

import argparse
import timeit

import torch
import torchvision
from devices import add_device_option, choose_device

import torch_dml_ops

parser = argparse.ArgumentParser(description=__doc__)
add_device_option(parser)
device = choose_device(parser.parse_args().device)

features = torch.rand(1, 256, 38, 63)
boxes = (torch.rand(100, 2, 2) * torch.tensor([1000, 600])).sort(1).values.flatten(1)  # x1, y1, x2, y2
on_device = features.to(device), [boxes.to(device)]
calls = {
    "torchvision, on the CPU": lambda: torchvision.ops.roi_pool(features, [boxes], 7, spatial_scale=1 / 16),
    "torch_dml_ops": lambda: torch_dml_ops.roi_pool(*on_device, 7, spatial_scale=1 / 16).cpu(),
}
print("The results are equal:", torch.equal(*(call() for call in calls.values())))
for name, call in calls.items():
    print(f"{name}: {1000 * min(timeit.repeat(call, number=1, repeat=3)):.1f} ms")
