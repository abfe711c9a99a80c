"""Many kinds of client against one server for a long time: `make soak`."""
