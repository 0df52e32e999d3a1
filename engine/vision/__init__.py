"""Images, from compressed bytes to the embeddings that stand in a prompt."""
