"""The command line: commands, task files and data files."""
