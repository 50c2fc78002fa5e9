"""A loss in chunks against PyTorch's own ways, on language models with large vocabularies."""
