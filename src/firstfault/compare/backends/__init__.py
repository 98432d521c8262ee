"""One package for each framework. They are imported by name, when a comparison needs them."""
