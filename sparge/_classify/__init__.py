"""Classes the blocks of any mask as empty, full or partial, which gives a `TokenMask`."""
