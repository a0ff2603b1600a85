"""The stored records, and the rules over them. All of it is plain data and pure functions."""
