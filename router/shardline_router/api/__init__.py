"""The HTTP side of the router. Each dialect maps its bodies onto the one internal request, and its events back."""
