"""Arrays, errors, checks and stored formats. Imports nothing else from sparge."""
