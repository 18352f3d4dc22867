"""An OpenAI-compatible server that prefills and decodes in different processes.

    python -m examples.serving

`prefill.py`, `decode.py` and `engine.py` have all the calls into akv's runtime. `router.py` has the
retries, and `fleet.py` chooses the workers. docs/embedding.md walks through them.
"""
