"""The home of version-gated fixes to third-party code. Importing it changes nothing, and it imports nothing of ours."""
