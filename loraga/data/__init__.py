"""From files to micro-batches, in four stages: `files`, `examples`, `tokens`, `batches`. None imports Paddle."""
