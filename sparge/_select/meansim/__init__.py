"""`MeanSim` on the host and on a GPU."""
