"""Everything that uses torch's private names or patches another package."""
