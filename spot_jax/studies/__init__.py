"""Groups of runs: sweeps, predefined studies and the paper's tables."""
