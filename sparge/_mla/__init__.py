"""Multi-head latent attention. `sparge.mla` has its public names."""
