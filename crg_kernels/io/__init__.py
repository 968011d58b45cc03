"""Reading and writing records and stored formats."""
