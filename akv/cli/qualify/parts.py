"""The checks, by the names that `--only` takes. The parser lists them without importing torch."""

CHECKS = {
    "layouts": "real models' pages arrive, and no other byte changes",
    "frozen-writer": "no late byte lands after a writer is frozen halfway",
    "killed-writer": "the same after it is killed",
    "frozen-receiver": "a sender's released pages are not read again",
    "rate": "akv beside bare NIXL, which never fails a run",
}

USUAL_MIB = 128  # four of a GPU's slots
LEAST_MIB, MOST_MIB = 4, 4096  # the least gives a pool that holds a page of every model
