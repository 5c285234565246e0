"""The command line: a thin shell over the same calls. Nothing here imports torch until a command runs."""
