"""The syntax of a model's replies: learned from its template, described as data, enforced and read back."""
