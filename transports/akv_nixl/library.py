"""Importing NIXL without disturbing the host's logging or standard output."""

import functools
import logging
import logging.config
import os
import threading
from typing import Any

_importing = threading.Lock()


def bare_agent(name: str) -> Any:
    """Return an agent with no back end yet, and none of NIXL's threads."""
    config = bindings().nixlAgentConfig()
    config.useProgThread = config.useListenThread = False
    return bindings().nixlAgent(name, config)


@functools.cache
def bindings() -> Any:
    """Return the `nixl` package, which exports the C++ bindings. This blocks the first time.

    akv does not use the Python wrapper, `nixl_agent`. Its handles release themselves on whichever
    thread collects them, and it serialises descriptors with pickle.
    """
    # UCX writes its warnings to standard output unless it is told otherwise before it loads.
    os.environ.setdefault("UCX_LOG_FILE", "stderr")
    with _importing:
        # `import nixl` calls dictConfig, which closes every handler in the process, adds one that
        # writes to standard output, and then changes `raiseExceptions`.
        configure, raising = logging.config.dictConfig, logging.raiseExceptions
        importer = threading.current_thread()

        def configure_for_others(config: Any) -> None:
            if threading.current_thread() is not importer:
                configure(config)

        logging.config.dictConfig = configure_for_others
        try:
            import nixl
        except ImportError as error:
            remedy = 'install nixl, or pass transport="tcp" on every worker'
            raise ImportError(f"NIXL cannot be imported ({error}): {remedy}") from error
        finally:
            logging.config.dictConfig, logging.raiseExceptions = configure, raising
    return nixl
