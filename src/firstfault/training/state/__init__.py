"""A training's state, in any framework: finding it, writing it down and putting it back."""
