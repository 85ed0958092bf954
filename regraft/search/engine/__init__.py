"""`regraft tune`: the fastest engine settings that fit this machine."""
