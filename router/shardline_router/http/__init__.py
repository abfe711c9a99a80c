"""Transport only: connections, bodies, routes, server-sent events and pages."""
