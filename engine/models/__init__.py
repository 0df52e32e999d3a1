"""One file for each model family, written once for every back end."""
