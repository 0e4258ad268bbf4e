"""One script for each project. They run in its environment, so they import nothing from `robust`."""
