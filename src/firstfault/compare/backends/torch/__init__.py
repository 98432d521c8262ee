"""PyTorch, as reference and as candidate."""
