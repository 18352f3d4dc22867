"""The side that offers pages and writes them."""
