"""Every patch of and workaround for Paddle and PaddleNLP. Importing one applies nothing."""
