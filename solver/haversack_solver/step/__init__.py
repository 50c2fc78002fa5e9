"""Shares the memory of a training step among its calls of compiled graphs."""
