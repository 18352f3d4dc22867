"""The benchmark's parts. The parser lists them without importing torch."""

PARTS = {
    "transfers": "large transfers by fragment size, beside bare NIXL, gloo and Mooncake",
    "latency": "one page alone and many at once, beside a ZeroMQ round trip",
    "ceiling": "a long request when the copies and the link take no time",
    "cost": "the event loops' CPU time for long requests, beside that for one page",
    "gil": "transfers beside a thread that holds the GIL",
    "models": "large transfers of Llama-70B and DeepSeek pages",
    "mixed": "one page beside a stream of four times --mib",
    "scale": "many peers and many waiting transfers",
    "stores": "fetches and lookups, beside a plain reader",
}
