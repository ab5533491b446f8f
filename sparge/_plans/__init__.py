"""Plans: a problem becomes kernels, grids, parameters and a workspace, once for each shape."""
