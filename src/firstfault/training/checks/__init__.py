"""The checks for silent faults that need no tensors. Each adapter feeds them."""
