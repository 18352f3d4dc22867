"""The device that the tests' caches are on. It travels in the environment, to reach children."""

import os

import torch

VARIABLE = "PYTEST_AKV_DEVICE"


def device():
    return os.environ.get(VARIABLE, "cpu")


def on_host():
    """False for "cpu:0" too, which runs the oracles' code for a device without one."""
    return device() == "cpu"


def indexable(tensor):
    """For an oracle. NumPy is several times faster, where it can reach."""
    return tensor.numpy() if tensor.is_cpu and device() != "cpu:0" else tensor


def like(target, array):
    return torch.from_numpy(array).to(target.device) if torch.is_tensor(target) else array


def as_array(values):
    return values.cpu().numpy() if torch.is_tensor(values) else values
