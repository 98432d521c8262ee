"""Every patch of the framework, and `attach`, which builds the parts and wires them."""
