"""Records of what the program owns: optimizers, parameters and loaders."""
