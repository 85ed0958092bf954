"""From users' files to tokens: find, read, recognise, render, mask, split and store."""
