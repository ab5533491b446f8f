"""Arguments become one validated problem, which every back end works from."""
