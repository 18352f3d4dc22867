"""The side that claims pages and grants memory for them."""
