"""The main loops. A kernel that imports one of these files gets a copy of its text in place of the import."""
