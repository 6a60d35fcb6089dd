"""The way into torch-directml: its objects, its command list, and the programs that we put there."""
