"""Arrays, errors and the checks of single options. Imports nothing else from sparge."""
