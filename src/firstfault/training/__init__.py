"""The core: what to make of each update of a training. It holds no tensor of any framework."""
