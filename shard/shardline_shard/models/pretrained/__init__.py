"""A model as transformers builds it, from which both the paged and the stock lane start."""
