"""Haversack against stock PyTorch on training steps under inductor."""
