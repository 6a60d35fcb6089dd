"""Generated calls of every rule of patch(), which the self-check and the tests hold against the CPU."""
