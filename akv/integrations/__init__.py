"""Adapters for engines. Each needs its engine installed, and `import akv` imports none."""
