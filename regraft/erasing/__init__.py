"""`regraft erase`: finds and removes the copies that regraft has made of some rows."""
