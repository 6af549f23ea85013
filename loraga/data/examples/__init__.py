"""Turns each record into a checked example: a conversation, a text or tokens."""
