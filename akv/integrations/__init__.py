"""Adapters for other libraries. Each needs its library, and `import akv` imports none."""
