"""The only code that knows an architecture or a TransformerLens version."""
