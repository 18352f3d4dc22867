"""Hashing a loaded model's parameters, to tell whether an update has changed them."""

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from xxhash import xxh3_128

_WORDS = 1 << 22  # in a chunk, which needs 64 MiB of the device's memory while it is summed


def digest_of_model(model: torch.nn.Module, *, without: str | None = None) -> str:
    """Hash all that a checkpoint can set: a model's parameters and its persistent buffers.

    Args:
        without: Leave out the tensors that have this in their names.
    """
    tensors: list[tuple[str, torch.Tensor]] = list(model.named_parameters())
    for prefix, module in model.named_modules():
        # Only `state_dict` shows in public which buffers persist, and it runs an engine's hooks.
        transient = module._non_persistent_buffers_set  # noqa: SLF001
        buffers = module.named_buffers(recurse=False)
        tensors += ((f"{prefix}.{name}", each) for name, each in buffers if name not in transient)
    return digest_of_parameters(each for each in tensors if not (without and without in each[0]))


@torch.inference_mode()
def digest_of_parameters(parameters: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Hash every byte of some named tensors, on the devices where they are.

    Each chunk is reduced to the sum of its 32-bit words times random 64-bit factors. That runs at
    the speed of the device's memory, and misses a changed chunk with a chance of at most 2**-33.
    """
    factors = cache(_factors)  # a local cache, so that the factors are freed on return
    digest = xxh3_128()
    for name, parameter in parameters:
        for tensor in _plain(parameter):
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            chunks = torch.split(_words(tensor), _WORDS)
            sums = [(chunk * factors(chunk.device)[: len(chunk)]).sum() for chunk in chunks]
            digest.update(torch.stack(sums).cpu().numpy().tobytes())
    return digest.hexdigest()


def _factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    factors = torch.empty(_WORDS, dtype=torch.int64, device="cpu")
    return factors.random_(-(2**63), None, generator=generator).to(device)


def _plain(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the tensors that hold a parameter's bytes. A quantised parameter may wrap several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain(getattr(tensor, name))
    elif tensor.numel() and not tensor.is_meta:
        yield tensor.data


def _words(tensor: torch.Tensor) -> torch.Tensor:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)  # spares a transposed copy
    data = tensor.permute(order).contiguous().view(-1).view(torch.uint8)
    aligned = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    return data.view(torch.int32) if aligned else data
