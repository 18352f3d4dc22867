"""An OpenAI-compatible server that prefills and decodes in different processes.

    python -m examples.serving

`prefill.py`, `decode.py` and `engine.py` have all the calls into akv's runtime, and `router.py` has
the retries. docs/embedding.md walks through them.
"""
