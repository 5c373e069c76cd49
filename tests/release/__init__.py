"""What the user docs of release 0.1.0 show. Add to it freely: changing or removing a line breaks users' programs."""
