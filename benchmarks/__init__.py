"""The benchmarks for akv's maintainers. They are not in the wheel.

`python -m benchmarks` runs the parts of `akv bench`, and adds other libraries, the parts that
measure akv's own code, and a chart. `docs/performance.md` has the method and the figures.
"""
