"""The forward pass of attention, over the blocks that any selector gives it."""
