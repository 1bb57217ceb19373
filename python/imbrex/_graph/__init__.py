"""The graph back end, and the compiling of repeated blocks with it."""
