"""Problems, texts, images, audio and token counts, and the readers of their files."""
