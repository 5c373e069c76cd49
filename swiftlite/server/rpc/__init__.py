"""The server's side of the remote backend, and the routes that control the engine."""
