"""The one decoder that the commands run, for every family and layout."""
