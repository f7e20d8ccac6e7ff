"""Machine-dependent code: devices, the workdir and checkpoints."""
