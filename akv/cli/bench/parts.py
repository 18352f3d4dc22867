"""The parts that `--only` takes. They stand apart so that the parser need not import torch."""

PARTS = {
    "transfers": "large transfers by fragment size, beside bare NIXL",
    "latency": "one page alone and many at once, beside a ZeroMQ round trip",
    "models": "large transfers of Llama-70B and DeepSeek pages",
    "mixed": "one page beside a stream of four times --mib",
    "memory": "the memory tier beside a plain copy, and a peer's beside a receive",
    "stores": "fetches and lookups, beside a plain reader",
}
QUICK_PARTS = "transfers", "latency"
