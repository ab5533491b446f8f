"""What the integrations share: routing a model's SDPA calls to sparge."""
