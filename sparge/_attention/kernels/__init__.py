"""The main loops of attention: what each supports, its tile sizes and its launch."""
