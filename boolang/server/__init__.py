"""The HTTP API and the playground. See docs/server.md."""
