"""Reading and writing files: audio, tables and directories."""
