"""Where a candidate parts from its reference."""
