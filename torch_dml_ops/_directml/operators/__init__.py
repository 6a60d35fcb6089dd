"""This package's operators, and the samplers that it gives torch and torchvision."""
