"""The indexer, which chooses the keys of sparse MLA. Its public names are in `sparge.mla`."""
