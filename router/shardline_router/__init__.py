"""The router: HTTP, text, validation and scheduling."""
