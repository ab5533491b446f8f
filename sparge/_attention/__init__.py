"""`attention` and `blockmap`, from their signatures down to the choice of a back end."""
