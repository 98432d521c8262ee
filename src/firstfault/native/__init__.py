"""Native code: what a dying process can tell about itself."""
