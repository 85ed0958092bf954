"""The functions that `regraft` exports, and that the commands are thin over. Each imports its libraries when called."""
