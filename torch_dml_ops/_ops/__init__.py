"""One file per operator: its schema, checks, fake kernel, derivatives, function and module."""
