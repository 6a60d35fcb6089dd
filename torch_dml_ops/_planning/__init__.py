"""What every backend must work out alike: which boxes are good, and where samples lie."""
