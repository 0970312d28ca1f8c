"""From what the config names to rows: files of each kind, folders, data sets and rows in memory."""
