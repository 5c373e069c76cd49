"""The far side of the remote backend: an engine that does what messages ask. It knows no transport."""
