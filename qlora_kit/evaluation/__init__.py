"""Did it help? Tasks, comparison and chat."""
