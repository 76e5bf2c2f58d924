"""What defines a run: its settings, the defaults that fill them in, and named recipes."""
