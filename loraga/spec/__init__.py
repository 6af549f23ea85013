"""What a model computes and which tensors it has. Nothing here needs Paddle or knows a family."""
