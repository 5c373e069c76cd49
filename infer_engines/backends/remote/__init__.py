"""The client of `swift deploy`, as a backend. The other side is `swiftlite/server/rpc/`."""
