"""Vision towers: from an image's patches to embeddings for the text model."""
