"""Turns each example into rows of tokens, through the chat template and the tokenizer."""
