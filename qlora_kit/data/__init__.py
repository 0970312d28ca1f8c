"""Files and hub data sets -> rows -> conversations and texts -> Examples."""
