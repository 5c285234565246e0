"""Reading what each part of a model writes, through the unembedding."""
