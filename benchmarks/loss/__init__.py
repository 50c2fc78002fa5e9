"""Losses and MLPs in chunks, against other ways, on language models."""
