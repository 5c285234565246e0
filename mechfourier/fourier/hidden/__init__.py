"""Waves in the embeddings and hidden states themselves, for any tokenizer."""
