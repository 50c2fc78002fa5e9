"""Finds plans, by annealing over the tensors to save."""
