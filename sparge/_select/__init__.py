"""The selectors, which choose the blocks that attention computes, and their results."""
