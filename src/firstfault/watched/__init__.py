"""The framework-free half of what runs inside the watched process. Standard library only."""
