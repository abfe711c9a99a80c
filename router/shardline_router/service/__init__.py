"""The API without HTTP: hand in requests, and read their streams."""
