"""A recording keeps a program's calls in a file, to be checked on another device."""
