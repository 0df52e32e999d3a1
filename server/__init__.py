"""The command line and the HTTP APIs."""
