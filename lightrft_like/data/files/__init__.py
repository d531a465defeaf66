"""From what the user names to tables of rows: files, folders, splits and limits."""
