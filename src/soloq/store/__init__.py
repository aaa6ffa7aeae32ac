"""The only code that knows Redis. Importing this package alone loads no Redis library."""
