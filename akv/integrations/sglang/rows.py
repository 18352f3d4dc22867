"""A request's row of SGLang's metadata buffers, such as its first token, as akv's payload."""

from typing import Any

import torch

import akv
from akv.integrations.common import MAX_AUX_BYTES

# A server with no drafter has a placeholder for these, and the other side may have a drafter.
_DRAFTERS = "output_hidden_states"
_SETTINGS = (
    "--disaggregation-max-top-logprobs-num, --sampling-mask-max-tokens, "
    "SGLANG_ENABLE_DISAGG_SAMPLING_MASK and SGLANG_DISAGG_CUSTOMIZED_INFO_MAX_BYTES"
)
_FRAMING = 4096  # more than the buffers' names and lengths take


class MetadataRows:
    """The scheduler's thread copies each row, so no transfer ever touches SGLang's buffers.

    Raises:
        ConfigError: The buffers are on a device, or a row is too large for a payload.
    """

    def __init__(self, buffers: Any) -> None:
        tensors = {name: each for name, each in vars(buffers).items() if torch.is_tensor(each)}
        if not all(tensor.is_cpu for tensor in tensors.values()):
            raise akv.ConfigError(
                "akv needs SGLang's metadata buffers on the host: "
                "unset SGLANG_MOONCAKE_CUSTOM_MEM_POOL"
            )
        # Unlike torch, NumPy copies a row without releasing the GIL.
        self._buffers = {name: each.view(torch.uint8).numpy() for name, each in tensors.items()}
        self._sizes = {name: buffer.shape[1] for name, buffer in self._buffers.items()}
        if (size := sum(self._sizes.values())) > (limit := MAX_AUX_BYTES - _FRAMING):
            raise akv.ConfigError(
                f"a request's metadata takes {size} bytes, and akv carries {limit}: "
                f"lower one of {_SETTINGS}"
            )

    def read(self, index: int) -> dict[str, bytes]:
        return {name: buffer[index].tobytes() for name, buffer in self._buffers.items()}

    def write(self, index: int, row: dict[str, bytes]) -> None:
        """Raises `PayloadError`, with nothing written, if prefill's buffers are not like these."""
        if len(row.get(_DRAFTERS, b"")) != self._sizes[_DRAFTERS]:
            row = row | {_DRAFTERS: bytes(self._sizes[_DRAFTERS])}
        sizes = {name: len(data) for name, data in row.items()}
        if differing := sorted({name for name, _ in sizes.items() ^ self._sizes.items()}):
            raise akv.PayloadError(
                f"prefill and decode differ in their metadata buffers {differing}: "
                f"give both the same {_SETTINGS}"
            )
        for name, data in row.items():
            self._buffers[name][index] = memoryview(data)
