"""From data files to packed token batches. Nothing here imports Paddle."""
