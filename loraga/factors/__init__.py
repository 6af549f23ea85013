"""The math: a gradient goes in and factors come out. Nothing here knows about processes."""
