"""akv's stores as the storage back end of SGLang's HiCache."""
