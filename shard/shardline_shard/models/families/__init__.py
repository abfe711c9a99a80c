"""One short file for each native family: it names modules, and fills a `Decoder` with layers."""
