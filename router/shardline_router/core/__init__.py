"""Plain types that every layer shares: requests, results, errors and limits."""
