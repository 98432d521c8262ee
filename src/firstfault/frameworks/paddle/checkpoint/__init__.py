"""Save and restore models, optimizers and random state."""
