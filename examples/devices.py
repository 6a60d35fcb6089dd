"""The examples' --device option."""

import argparse
import sys

import torch


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "directml"], help="default: DirectML if there is an adapter")


def choose_device(name: str | None) -> torch.device:
    if name != "cpu":
        try:
            import torch_directml
        except ImportError as error:
            problem = str(error)
        else:
            if torch_directml.is_available():
                device = torch_directml.device()
                print(f"Running on DirectML: {torch_directml.device_name(device.index).rstrip(chr(0))}")
                return device
            problem = "there is no adapter"
        if name == "directml":
            sys.exit(f"DirectML is not available: {problem}")
    print("Running on the CPU")
    return torch.device("cpu")
