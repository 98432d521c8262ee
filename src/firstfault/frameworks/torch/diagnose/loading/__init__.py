"""A state dict did not load: how it differs, and where the model came to be as it is."""
