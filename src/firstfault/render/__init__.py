"""Show findings and rules to people."""
