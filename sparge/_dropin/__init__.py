"""What the integrations share: taking over a model's attention calls. All of it needs torch."""
