"""Find where two training runs part, and why."""
