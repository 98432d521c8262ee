"""Plain data that adapters hand to rules: no tensors, no framework."""
