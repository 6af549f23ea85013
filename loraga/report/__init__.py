"""What a user reads afterwards: the summary and the page for an init, and the loss plot."""
