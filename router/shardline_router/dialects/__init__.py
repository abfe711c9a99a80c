"""Each dialect maps its bodies onto the one internal request, and its events back."""
