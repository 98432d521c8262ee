"""A quantised model, judged layer by layer against the floor of its own scheme."""
