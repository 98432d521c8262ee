"""Run taped calls again, and follow each non-finite value to its origin."""
