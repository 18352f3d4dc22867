"""The benchmark's parts. The parser lists them without importing torch."""

PARTS = {
    "transfers": "large transfers by fragment size, beside bare NIXL, gloo and Mooncake",
    "latency": "one page alone and many at once, beside a ZeroMQ round trip",
    "models": "large transfers of Llama-70B and DeepSeek pages",
    "mixed": "one page beside a stream of four times --mib",
    "scale": "many peers and many waiting transfers",
    "stores": "fetches and lookups, beside a plain reader",
}
