"""The command line. A command imports the heavy libraries only once its arguments and config are known to be good."""
