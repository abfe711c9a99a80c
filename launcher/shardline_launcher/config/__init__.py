"""From the command line and the environment to the settings of each process."""
