"""`akv demo`: a real model, prefilled in one process and decoded in another."""
