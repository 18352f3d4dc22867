"""Triton's interpreter makes some masks integers, and then refuses them. Importing this mends that.

vLLM's kernels for context parallelism and for Mamba's checkpoints have such masks.
"""

from triton.language import int1
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


def load(self, pointers, mask, *rest):
    return _load(self, pointers, TensorHandle(mask.data != 0, int1), *rest)


def store(self, pointers, value, mask, *rest):
    return _store(self, pointers, value, TensorHandle(mask.data != 0, int1), *rest)


InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load, store
