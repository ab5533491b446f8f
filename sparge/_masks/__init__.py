"""Which keys each query sees."""
